"""Says which patterns a task has, and whether one that was not served puts its tier in doubt."""

import contextlib

from harness.core.measurement import Patterns, Timing
from harness.engine.graph.rewriting.stand_ins import stand_in
from harness.engine.kernels.recorded import Left
from harness.engine.trials.bench import Bench
from harness.engine.trials.log import TrialLog


def report_patterns(
    bench: Bench, log: TrialLog, rewrites: bool, floor_us: float, timings: dict[str, Timing]
) -> None:
    """With `rewrites`, a pattern that no right implementation serves counts as untried."""
    log.step("looking for patterns")
    recorded, given = bench.recorded, [bench.correct[name].left for name in timings]
    found = tuple(dict.fromkeys(each.kind for each in recorded.patterns)) if rewrites else ()
    lefts = [Left()] if Left() in given else [each or recorded.left for each in given]
    if not rewrites:
        lefts = [Left(precisions=each.precisions) for each in lefts]
    # Among equals, one that says why.
    least = min(lefts, key=lambda each: (len(each.names), not any(each.patterns.values())))
    for kind, why in least.patterns.items():
        cause = why or bench.obstacles.get(kind) or _why(log)
        log.warn(f"Its {kind} could not be rewritten: {cause}.")
    likely_us = None
    if least.names:
        # The hint is worth no failure: a stand-in may not exist, or may not fit the memory.
        with contextlib.suppress(Exception):
            alone_us = bench.time_alone_us(stand_in(recorded.patterns, bench.device))
            best_us = min(each.time_us for each in timings.values())
            likely_us = min(best_us, max(floor_us, alone_us)) if recorded.patterns else None
    log.patterns(Patterns(found, tuple(least.names), likely_us))


def _why(log: TrialLog) -> str:
    own = [each for each in log.trial.outcomes if each.name.startswith("rewritten")]
    reason = next((each.reason for each in own if each.reason), "no attempt was right")
    return reason.partition("\n")[0][:200].rstrip(".")
