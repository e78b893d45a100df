"""How much speed is left in a task after the best standard tools.

The names in `__all__` are the Python interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import (
        BadInput,
        Run,
        apply,
        bench,
        compare,
        gate,
        history,
        judge,
        load_kernel,
        load_runs,
        measure,
        rank,
        roofline,
        sweep,
    )

__all__ = [
    "BadInput",
    "Run",
    "apply",
    "bench",
    "compare",
    "gate",
    "history",
    "judge",
    "load_kernel",
    "load_runs",
    "measure",
    "rank",
    "roofline",
    "sweep",
]


def __getattr__(name: str) -> Any:
    # Workers import this package in interpreters that have none of the main process's libraries.
    if name in __all__:
        return getattr(importlib.import_module("harness.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
