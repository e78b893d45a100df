"""Finds the objects that a function of the caller's can work on."""

import functools
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_MOST_ITEMS = 10_000  # a longer container is a data set, and holds no model


def reachable(roots: Iterable[Any], through_functions: bool = True) -> list[Any]:
    """Returns the roots and all that they hold or close over, the nearest first."""
    found: dict[int, Any] = {}
    pending = deque(roots)
    while pending:
        each = pending.popleft()
        if id(each) not in found:
            found[id(each)] = each
            pending.extend(_held_by(each))
            pending.extend(_used_by(each) if through_functions else ())
    return list(found.values())


def outermost_models(objects: list[Any]) -> list[torch.nn.Module]:
    modules = [each for each in objects if isinstance(each, torch.nn.Module)]
    inner = {child for each in modules for child in each.children()}
    return [each for each in modules if each not in inner]


def _is_of_python(value: Any) -> bool:
    """Returns whether its class comes with Python, as a logger's, a file's and a thread's do."""
    package = type(value).__module__.partition(".")[0]
    return package in sys.stdlib_module_names and package != "types"


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MOST_ITEMS else ()
    if isinstance(value, torch.Tensor | ModuleType | type) or _is_of_python(value):
        return ()
    return [vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else ()


def _used_by(value: Any) -> Iterable[Any]:
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if not isinstance(value, FunctionType):
        return ()
    cells = [each for cell in value.__closure__ or () for each in gc.get_referents(cell)]
    # A library's globals are its own.
    names = () if "site-packages" in value.__code__.co_filename else _names_in(value.__code__)
    used = [value.__globals__[name] for name in names if name in value.__globals__]
    return *cells, *used, value.__defaults__, value.__kwdefaults__


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        yield from _names_in(each) if isinstance(each, CodeType) else ()
