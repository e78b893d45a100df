"""The built-in tasks. Each module is a task file, as a user would write it.

Listing and reading them needs no torch, so the main process can do that too.
"""

import ast
from pathlib import Path

from harness.core.spec import Sources
from harness.system.errors import unknown
from harness.system.files import read_text

CATALOGUE = Path(__file__).parent


def catalogue_names() -> list[str]:
    return sorted(path.stem for path in CATALOGUE.glob("[!_]*.py"))


def builtin_sources(name: str) -> Sources:
    if name not in catalogue_names():
        raise unknown("task", name, catalogue_names())
    return Sources(f"{name}.py", {f"{name}.py": read_text(CATALOGUE / f"{name}.py")})


def reference_text(text: str) -> str:
    """Returns a built-in task's inputs and reference, with the names in its file that they use."""
    statements, wanted, kept = ast.parse(text).body, {"make_inputs", "reference"}, list[ast.stmt]()
    while new := [e for e in statements if e not in kept and _defined_by(e) & wanted]:
        kept += new
        wanted |= {e.id for each in new for e in ast.walk(each) if isinstance(e, ast.Name)}
    parts = (ast.get_source_segment(text, each) for each in statements if each in kept)
    return "\n\n".join(filter(None, parts))


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef):
        return {statement.name}
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {
        each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)
    }
