"""Says what puts a tier in doubt: a pattern that was not served, or waste that is left."""

import contextlib
import functools

import torch

from harness.core.measurement import Patterns, Timing
from harness.core.spec import Spec
from harness.core.tiers import tier_of
from harness.core.work import Waste
from harness.engine.graph.obstacles import REFUSALS, Mismatch
from harness.engine.graph.patterns import Pattern, kinds_of, with_options
from harness.engine.graph.waste import place_of, waste_in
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
    for fault in recorded.faults or ():
        log.warn(f"A faster way may have been missed, since {fault}.")
    patterns = (
        list(with_options(recorded.patterns, bench.device)) if rewrites or least.names else []
    )
    likely_us = None
    if least.names and patterns:
        with contextlib.suppress(Mismatch, *REFUSALS):  # a stand-in may not exist, or not fit
            best_us = min(each.time_us for each in timings.values())
            likely_us = min(best_us, max(floor_us, _stand_in_us(bench, patterns)))
    untried = (*least.names, *(["patterns"] if recorded.faults else []))
    is_grouped = "experts" in kinds_of(recorded.patterns) or any(
        step.name == "_grouped_mm" for step in recorded.graph.steps
    )
    if is_grouped and loops_over_groups(bench.info.architecture, bench.dtype):
        log.warn(
            "Torch's grouped product is only a loop over the groups, on this card in this dtype."
        )
        untried = (*untried, "grouped product")
    log.patterns(Patterns(kinds_of(patterns) if rewrites else (), untried, likely_us))


def loops_over_groups(architecture: str, dtype: str) -> bool:
    """Says whether this is a GPU on which torch has no one kernel for a grouped product."""
    is_gpu = architecture.startswith(("sm_", "gfx"))
    return is_gpu and not (dtype == "bf16" and architecture in ("sm_90", "sm_100", "sm_103"))


def floor_waste(bench: Bench, spec: Spec) -> list[Waste]:
    """Returns what may raise the floor, now that the reference has run on real values."""
    recorded = bench.recorded
    if known := [each for each in spec.waste if each.raises_floor]:
        return known
    version = (recorded.plans.least if spec.work_as_written else None) or recorded
    return [each for each in waste_in(version, spec.work) if each.raises_floor]


def report_waste(
    bench: Bench, log: TrialLog, spec: Spec, floor_us: float, timings: dict[str, Timing]
) -> None:
    """Logs what is wasted in the floor's work, and in the fastest implementation's."""
    log.step("looking for waste")
    best = bench.correct[min(timings, key=lambda name: timings[name].time_us)]
    moved = next(each.moved_bytes for each in log.trial.outcomes if each.name == best.name)
    waste = floor_waste(bench, spec)
    # A compiler may have fused a large tensor away. Its elements must still be worked out, though.
    is_slow = tier_of(timings[best.name].time_us / floor_us) in ("T1", "T2")
    large = (e for e in waste_in(best.version or bench.recorded, spec.work) if not e.raises_floor)
    waste += [each for each in large if is_slow or not moved or moved > 2 * each.bytes]
    if spec.work_as_written and not any(bench.correct[name].version for name in timings):
        least = bench.recorded.plans.least
        where = place_of(least.changed[-1] if least and least.changed else "")
        waste.append(Waste(f"{where} has a cheaper order, which no incumbent that was timed has"))
    for line in best.version.cancelling[:1] if best.version else ():
        log.warn(
            f"{best.name} multiplies out the square in {place_of(line)}. It is right on these "
            "inputs, but loses digits on values that are far from zero and near each other."
        )
    log.waste(tuple(waste))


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
