"""Notices a candidate replacing something that its timing relies on.

Comparisons and the reference need no watching, since they run in the judge.
"""

import builtins
import inspect
import statistics
import sys
import time
from typing import Any

import torch

from harness.engine.internals import SPIN, Missing, dispatch_modes
from harness.engine.trials.judging import Wrong

_BUILTINS = ("max", "min", "sum", "len", "sorted", "range", "float", "int", "tuple", "list", "zip")


class PatchDetector:
    """Made before the candidate is imported."""

    def __init__(self) -> None:
        ours = [module for name, module in sys.modules.items() if name.startswith("harness.")]
        classes = [each for module in ours for each in vars(module).values() if _is_ours(each)]
        profiler, cuda = torch.autograd.profiler, torch.cuda
        whole = [*ours, *classes, time, statistics, profiler.profile, cuda.Event, cuda.Stream]
        places = [(owner, name) for owner in dict.fromkeys(whole) for name in vars(owner)]
        places += [(builtins, name) for name in _BUILTINS]
        places += [(cuda, name) for name in ("synchronize", SPIN, "stream", "Event", "Stream")]
        places += [(torch.Tensor, "sum"), (torch.Tensor, "fill_"), (profiler, "profile")]
        self._watched = [
            (owner, name, _identity(owner, name)) for owner, name in places if name[:2] != "__"
        ]
        self._hooks = _hooks()

    def check(self) -> None:
        for owner, name, (value, code) in self._watched:
            now = _identity(owner, name)
            if now[0] is not value or now[1] is not code:
                raise Wrong(f"it replaced {owner.__name__}.{name}, which the timing relies on")
        if _hooks() != self._hooks:
            raise Wrong("it left a hook on Python's or torch's calls")


def _is_ours(value: Any) -> bool:
    return inspect.isclass(value) and value.__module__.startswith("harness.")


def _identity(owner: Any, name: str) -> tuple[Any, Any]:
    value = vars(owner).get(name)
    return value, value.__code__ if inspect.isfunction(value) else None


def _hooks() -> tuple[Any, ...]:
    try:
        modes = dispatch_modes()
    except Missing:  # the judge has said so
        modes = None
    return sys.gettrace(), sys.getprofile(), modes
