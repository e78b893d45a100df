"""Says which patterns a task has, and whether one that was not served puts its tier in doubt."""

import contextlib
import functools

import torch

from harness.core.measurement import Patterns, Timing
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns import Pattern, kinds_of, with_options
from harness.engine.kernels.implementation import REFUSALS
from harness.engine.kernels.recorded import Shortfall
from harness.engine.trials.bench import Bench
from harness.engine.trials.log import TrialLog


def report_patterns(
    bench: Bench, log: TrialLog, rewrites: bool, floor_us: float, timings: dict[str, Timing]
) -> None:
    """Logs the patterns. With `rewrites`, one that no right implementation serves is untried."""
    log.step("looking for patterns")
    recorded, given = bench.recorded, [bench.correct[name].shortfall for name in timings]
    shortfalls = [Shortfall()] if Shortfall() in given else [e or recorded.shortfall for e in given]
    if not rewrites:
        shortfalls = [Shortfall(precisions=each.precisions) for each in shortfalls]
    # Among equals, one that says why.
    least = min(
        shortfalls, key=lambda e: (len(e.names), not any(p.why for p in e.patterns.values()))
    )
    for kind, unwritten in least.patterns.items():
        cause = unwritten.why or bench.unwritten.get(kind, unwritten).why or _why(log)
        log.warn(f"Its {kind} at {unwritten.line} could not be rewritten: {cause}.")
    for fault in recorded.faults:
        log.warn(f"A pattern may have been missed, since {fault}.")
    patterns = (
        list(with_options(recorded.patterns, bench.device)) if rewrites or least.names else []
    )
    likely_us = None
    if least.names and patterns:
        with contextlib.suppress(Mismatch, *REFUSALS):  # a stand-in may not exist, or not fit
            best_us = min(each.time_us for each in timings.values())
            likely_us = min(best_us, max(floor_us, _stand_in_us(bench, patterns)))
    untried = (*least.names, *(["patterns"] if recorded.faults else []))
    log.patterns(Patterns(kinds_of(patterns) if rewrites else (), untried, likely_us))


def _stand_in_us(bench: Bench, patterns: list[Pattern]) -> float:
    """Times plain library calls of the patterns' sizes, one after another, on random values."""

    @functools.cache
    def random(role: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=bench.device).to(dtype)

    calls = [call for pattern in patterns for call in pattern.stand_in(random)]
    return bench.time_alone_us(lambda: [call() for call in calls])


def _why(log: TrialLog) -> str:
    own = [each for each in log.trial.outcomes if each.name.startswith("rewritten")]
    reason = next((each.reason for each in own if each.reason), "no attempt was right")
    return reason.partition("\n")[0][:200].rstrip(".")
