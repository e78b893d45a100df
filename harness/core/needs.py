"""What a request must have for a setting to take effect."""

from typing import Any

from harness.core.meaning import Need

_BARE_TIMERS = ("best_of", "loop")
_SAMPLING_TIMERS = ("trace", "events", "wall")


def _may_compile(request: Any) -> bool:
    own = request.candidate.name or request.incumbent.extra
    return bool(own or set(request.incumbent.names) - {"eager", "library"})


EXPRESSION = Need("task=expr", lambda request: request.task.expr)
LIBRARY = Need("the incumbent library", lambda request: "library" in request.incumbent.names)
DATASHEET = Need("a datasheet", lambda request: request.hardware.is_datasheet)
CANDIDATE = Need("a candidate", lambda request: request.candidate.name)
GATE = Need("a gate", lambda request: request.gate.kinds)
REFERENCE_TIME = Need(
    "a gate with a reference time", lambda request: request.gate.kinds and not request.gate.headroom
)
BARE_TIMER = Need(
    "timer=best_of or loop", lambda request: request.timer.name not in _SAMPLING_TIMERS
)
SAMPLES = Need(
    "timer=trace or events",
    lambda request: request.timer.name not in _BARE_TIMERS or request.candidate.name,
)
COMPILER = Need("an incumbent that compiles", _may_compile)
INSTALL = Need(
    "env.torch, env.triton or env.packages",
    lambda request: request.env.pins or request.env.packages,
)
