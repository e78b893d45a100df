"""Reads modules of the engine as text, for files that must run without it."""

import ast
import importlib.resources


def copied_code(*modules: str) -> str:
    """Returns the code of these modules, such as "standalone.measuring", one after the other.

    Each is without its docstring and its imports from the engine: the file that takes the code
    must define those names itself. Nothing is imported, so torch is not loaded.
    """
    return "\n\n\n".join(map(_code_of, modules))


def _code_of(module: str) -> str:
    file = importlib.resources.files("harness.engine") / f"{module.replace('.', '/')}.py"
    text = file.read_text(encoding="utf-8")
    docstring, *statements = ast.parse(text).body
    lines = text.splitlines()
    for each in reversed([docstring, *filter(_imports_the_engine, statements)]):
        first = each.lineno - 1
        after_blank = first > 0 and not lines[first - 1]
        del lines[first - after_blank : each.end_lineno]
    return "\n".join(lines).strip()


def _imports_the_engine(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith(
        "harness.engine."
    )
