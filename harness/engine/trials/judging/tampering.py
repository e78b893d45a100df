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

_TIMING_CODE = (
    "harness.core.measurement",
    "harness.core.statistics",
    "harness.core.codec",
    "harness.engine.timing",
    "harness.engine.trials.judging",
)


def _used_by_timers() -> dict[Any, tuple[str, ...]]:
    cuda, profiler = torch.cuda, torch.autograd.profiler
    return {
        builtins: (
            "max",
            "min",
            "sum",
            "len",
            "sorted",
            "range",
            "float",
            "int",
            "tuple",
            "list",
            "zip",
        ),
        time: ("perf_counter_ns", "monotonic", "sleep"),
        statistics: ("median", "median_low", "fmean"),
        cuda: ("synchronize", SPIN, "stream", "Event", "Stream"),
        cuda.Event: ("record", "query", "synchronize", "elapsed_time"),
        torch.Tensor: ("sum", "fill_"),
        profiler: ("profile",),
        profiler.profile: tuple(vars(profiler.profile)),
    }


class PatchDetector:
    """Remembers what the timing relies on. Make it before the candidate is imported."""

    def __init__(self) -> None:
        ours = [module for name, module in sys.modules.items() if name.startswith(_TIMING_CODE)]
        classes = [each for module in ours for each in vars(module).values() if _is_ours(each)]
        places = [
            (owner, name) for owner in dict.fromkeys([*ours, *classes]) for name in vars(owner)
        ]
        places += [(owner, name) for owner, names in _used_by_timers().items() for name in names]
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
