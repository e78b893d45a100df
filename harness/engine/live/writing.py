"""Writes a function of the caller's as a file that another process can import."""

import ast
import builtins
import contextlib
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from harness.system.errors import BadInput

_STANDARD = sysconfig.get_path("stdlib")
_HOW = "Put the kernel in a file, and give FILE:NAME."


def text_of(kernel: Any) -> str:
    """Returns a module in which `run` is the kernel, with all that it uses.

    Raises BadInput if it uses something that has no source, such as a tensor.
    """
    writer = _Writer()
    writer.define("run", kernel)
    return "\n\n".join(writer.statements) + "\n"


def _is_installed(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None) or ""
    return (
        module is not None
        and module.__name__ != "__main__"
        and ("-packages" in file or not file or file.startswith(_STANDARD))
    )


class _Writer:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self._defined: dict[str, Any] = {}

    def define(self, name: str, value: Any) -> None:
        if not self._claim(name, value):
            return
        if (text := self._expression(name, value)) != name:
            self.statements.append(f"{name} = {text}")

    def _claim(self, name: str, value: Any) -> bool:
        """Gives the name to the value, and says whether it was still free."""
        is_free = name not in self._defined
        if self._defined.setdefault(name, value) is not value:
            raise BadInput(f"the kernel uses two things that are called {name}. {_HOW}")
        return is_free

    def _expression(self, name: str, value: Any) -> str:
        if isinstance(value, ModuleType):
            if not _is_installed(value):
                raise BadInput(f"the kernel uses your module {value.__name__}. {_HOW}")
            package = value.__name__.partition(".")[0]
            self._claim(package, sys.modules[package])
            if (statement := f"import {value.__name__}") not in self.statements:
                self.statements.append(statement)
            return value.__name__
        if isinstance(value, torch.dtype):
            return f"{self._expression(name, torch)}.{str(value).removeprefix('torch.')}"
        if isinstance(value, functools.partial):
            given = [self._expression(name, each) for each in (value.func, *value.args)]
            given += [f"{k}={self._expression(k, each)}" for k, each in value.keywords.items()]
            return f"{self._expression(name, functools)}.partial({', '.join(given)})"
        if inspect.ismethod(value) and inspect.isclass(value.__self__):
            return f"{self._expression(name, value.__self__)}.{value.__name__}"
        if type(value).__name__ == "constexpr":  # Triton's
            return f"{self._expression(name, type(value))}({self._expression(name, value.value)})"
        own = getattr(value, "__name__", "")
        module = inspect.getmodule(value) if own else None
        if _is_installed(module) and getattr(module, own, None) is value:
            return f"{self._expression(name, module)}.{own}"
        return self._source(name, value) if callable(value) else _literal(name, value)

    def _source(self, name: str, value: Any) -> str:
        """Writes a definition after what it uses, and returns its name. A lambda is returned."""
        plain = _unwrapped(value)
        node, text = _definition(name, plain)
        if plain is not value and not getattr(node, "decorator_list", None):
            raise BadInput(f"{name} is wrapped in a call that has no source. {_HOW}")
        if not isinstance(node, ast.Lambda):
            self._claim(node.name, value)
            if text in self.statements:
                return node.name
        scope = _scope_of(plain)
        for used in _free_names(text):
            if used in scope:
                self.define(used, scope[used])
            elif used in sys.modules and not hasattr(builtins, used):
                self.define(used, sys.modules[used])  # no closure holds what a decorator uses
            elif not (hasattr(builtins, used) or used in self._defined):
                raise BadInput(f"{name} uses {used}, whose value is not known. {_HOW}")
        if isinstance(node, ast.Lambda):
            return text
        self.statements.append(text)
        return node.name


def _unwrapped(value: Any) -> Any:
    """Returns the function under Triton's decorators and those that use `functools.wraps`."""
    while type(value).__module__.startswith("triton.") and hasattr(value, "fn"):
        value = value.fn
    return inspect.unwrap(value)


def _definition(name: str, value: Any) -> tuple[ast.Lambda | ast.FunctionDef | ast.ClassDef, str]:
    """Finds a function's or a class's source. A class is found by a method, as in a notebook."""
    functions = _functions_in(value)
    try:
        code = functions[0].__code__
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (IndexError, OSError, SyntaxError) as error:
        raise BadInput(f"the source of {name} cannot be found. {_HOW}") from error
    kinds = ast.Lambda | ast.FunctionDef | ast.ClassDef
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, kinds)
        and getattr(node, "name", "<lambda>") == value.__name__
        and _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
    ]
    if len(found) != 1:
        raise BadInput(f"the source of {name} cannot be told from its line's others. {_HOW}")
    return found[0], ast.unparse(found[0])


def _first_line(node: ast.Lambda | ast.FunctionDef | ast.ClassDef) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _functions_in(value: Any) -> list[FunctionType]:
    members = vars(value).values() if inspect.isclass(value) else [value]
    plain = (_unwrapped(getattr(each, "__func__", each)) for each in members)
    return [each for each in plain if isinstance(each, FunctionType)]


def _scope_of(value: Any) -> dict[str, Any]:
    scope: dict[str, Any] = {}
    for function in _functions_in(value):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | scope | {name: cell.cell_contents for name, cell in cells}
    return scope


def _free_names(text: str) -> list[str]:
    """Returns the names that a definition takes from around it, in its annotations too."""

    def names_in(code: CodeType) -> list[str]:
        loads = ("LOAD_GLOBAL", "LOAD_NAME")
        own = [each.argval for each in dis.get_instructions(code) if each.opname in loads]
        stored = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_NAME"}
        inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
        return [*(name for name in own if name not in stored), *itertools.chain(*inner)]

    names = names_in(compile(text, "kernel", "exec", dont_inherit=True))
    return [name for name in dict.fromkeys(names) if not name.startswith("__")]


def _literal(name: str, value: Any) -> str:
    with contextlib.suppress(ValueError, SyntaxError):
        if type(ast.literal_eval(text := repr(value))) is type(value):
            return text
    if isinstance(value, float):
        return f"float({str(value)!r})"
    raise BadInput(f"the kernel uses {name}, and a {type(value).__name__} has no source. {_HOW}")
