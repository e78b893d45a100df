"""The verdict: a pure function of a Spec and its Measurement."""

import math
from dataclasses import dataclass

from harness.core.flaws import FLAW_MEANINGS
from harness.core.measurement import Measurement
from harness.core.results import BAD_STATUSES, CANDIDATE, Result, by_incumbent, results_of
from harness.core.roofline import LEAST_CHAIN, STEP_US, Floor, floor_of
from harness.core.spec import Spec
from harness.core.statistics import Z_95, process_noise
from harness.core.tiers import tier_of
from harness.core.work import Waste, Work

# A launch costs 5 to 10 µs, so no kernel gets near a floor under this.
LAUNCH_US = 10.0
# Below this share of its span spent in kernels, a call is mostly waiting for launches.
BUSY_SHARE = 0.75
# Output that is still in L2 explains a little under the floor, but not this share of it.
FAR_BELOW_FLOOR = 0.75
_FAR_BELOW_ON_CPU = 0.25  # its caches are not flushed

CAVEAT_MEANINGS = {
    "incumbent_failed": "An incumbent has no time, so the headroom is only an upper bound.",
    "upper_bound": "A better call or order, a narrower precision or a kernel library was not "
    "tried, so the headroom is only an upper bound.",
    "avoidable_work": "The floor counts work that need not be done, so more may be left than the "
    "headroom says.",
    "wrong_floor": "The time is far under the floor, so the floor is wrong and the tier means "
    "nothing. Check the task's work.",
    "serial_chain": "Each of many steps needs the one before, so no kernel can reach the floor.",
    "below_floor": "The time is under the floor: L2 helped, or the work is overstated.",
    "near_boundary": "Within the noise, the headroom could lie in the next tier.",
    "launch_bound": "Launch cost, which the floor leaves out, is a large part of the time.",
    "throttled": "Power or heat lowered the GPU's clock during timing.",
    "shared_gpu": "Another program was using the GPU.",
    "graph_break": "torch.compile could not capture the reference in one graph.",
    "estimated_work": "The work is an estimate, and so is the floor.",
    "candidate_below_floor": "The candidate's time is far under the floor. Read its code before "
    "believing it.",
    "candidate_retimed": "A second clock contradicted the candidate's time, so the longer one "
    "counts.",
    "candidate_fragile": "The candidate is right on the task's values, and wrong on harder ones.",
    "candidate_reuses_output": "The candidate returns the same memory from every call, so each "
    "call destroys the last answer.",
    **{f"task_{flaw}": meaning for flaw, meaning in FLAW_MEANINGS.items()},
    "cpu": "Measured on a CPU. This says nothing about a GPU.",
}


@dataclass(frozen=True)
class Verdict:
    status: str  # ok, projected, failed
    floor: Floor
    results: list[Result]  # of the incumbents
    best: Result | None
    caveats: tuple[str, ...]
    candidate: Result | None = None
    gate: str | None = None  # pass or fail
    gate_us: float | None = None
    likely_us: float | None = None  # where the best time is only an upper bound
    torch_best: Result | None = None  # the best of the incumbents that are torch's
    waste: tuple[Waste, ...] = ()

    @property
    def every_result(self) -> list[Result]:
        return [*self.results, *filter(None, [self.candidate])]

    @property
    def time_us(self) -> float | None:
        return self.best.time_us if self.best else None

    @property
    def tier(self) -> str | None:
        return tier_of(self.time_us / self.floor.us) if self.time_us else None

    @property
    def torch_headroom(self) -> float | None:
        time_us = self.torch_best.time_us if self.torch_best else None
        return time_us / self.floor.us if time_us else None

    @property
    def error(self) -> str | None:
        if self.status != "failed":
            return None
        names_by_reason: dict[str | None, list[str]] = {}
        for name, result in by_incumbent(self.results).items():
            names_by_reason.setdefault(result.reason, []).append(name)
        reasons = (f"{', '.join(names)}: {why}" for why, names in names_by_reason.items())
        return f"no incumbent could be timed. {'; '.join(reasons)}"


def verdict_of(spec: Spec, measurement: Measurement) -> Verdict:
    floor = floor_of(spec.work, measurement.ceilings)
    by_name = {each.name: each for each in results_of(measurement)}
    candidate, results = by_name.pop(CANDIDATE, None), list(by_name.values())
    best = _fastest(results)
    if fastest := _fastest([*results, *filter(None, [candidate])]):
        floor = floor.in_view_of(fastest.time_us or math.inf)
    own_names = spec.request.incumbent.extra
    of_torch = [r for r in results if not (r.incumbent in own_names or r.outcomes[0].is_library)]
    torch_best = _fastest(of_torch)

    as_written = [each for each in results if each.incumbent != "rewritten"]
    flags = [
        {
            "estimated_work": spec.work.estimated,
            "launch_bound": floor.us < LAUNCH_US,
            "upper_bound": bool(best and spec.region and spec.region.is_minor),
            "serial_chain": is_serial(spec.work, floor),
            "graph_break": any(each.graph_breaks for r in as_written for each in r.outcomes),
            **dict.fromkeys(measurement.ceilings.caveats, True),
        }
    ]
    if best:
        flags += [_tier_caveats(best, results, floor, measurement), _conditions(best, measurement)]
    if candidate and candidate.status == "ok":
        own = {name: True for each in candidate.outcomes for name in each.caveats}
        own["candidate_below_floor"] = (candidate.time_us or math.inf) < FAR_BELOW_FLOOR * floor.us
        flags += [own, _conditions(candidate, measurement)]
    waste = _waste(spec, measurement, best, floor)
    flags += [{"avoidable_work" if each.raises_floor else "upper_bound": True} for each in waste]
    flags.append({f"task_{flaw}": True for flaw in measurement.flaws})
    caveats = tuple(name for name in CAVEAT_MEANINGS if any(each.get(name) for each in flags))
    status = "projected" if not measurement.trials else "failed" if results and not best else "ok"
    gate = _gate(spec, measurement, candidate, best, floor)
    likely_us = measurement.patterns.likely_us
    likely_us = min(likely_us, best.time_us) if likely_us and best and best.time_us else None
    return Verdict(
        status, floor, results, best, caveats, candidate, *gate, likely_us, torch_best, waste
    )


def _waste(
    spec: Spec, measurement: Measurement, best: Result | None, floor: Floor
) -> tuple[Waste, ...]:
    """Returns a trial's findings, which saw real values, or else the Spec's own."""
    waste = next((e.waste for e in measurement.trials if e.waste is not None), spec.waste)
    # Waste in torch's incumbents is no doubt where the best time is a T4's, or a library's.
    if best and best.time_us:
        is_served = tier_of(best.time_us / floor.us) == "T4" or best.outcomes[0].is_library
    else:
        is_served = bool(measurement.trials)
    return tuple(e for e in waste if (not floor.given_us if e.raises_floor else not is_served))


def _fastest(results: list[Result]) -> Result | None:
    timed = [each for each in results if each.time_us]
    return min(timed, key=lambda each: each.time_us or math.inf, default=None)


def is_serial(work: Work, floor: Floor) -> bool:
    return work.serial_products >= LEAST_CHAIN and work.serial_products * STEP_US > floor.us


def _gate(
    spec: Spec,
    measurement: Measurement,
    candidate: Result | None,
    best: Result | None,
    floor: Floor,
) -> tuple[str | None, float | None]:
    """Whatever is missing, it is never a pass."""
    gate, given = spec.request.gate, spec.gate_time
    if not (gate.kinds and candidate):
        return None, None
    if gate.headroom:
        is_within = candidate.time_us and candidate.time_us <= gate.headroom * floor.us
        return "pass" if is_within else "fail", floor.us
    reference_us = given.time_us if given else best.time_us if best else None
    # The timer can turn out to be a fallback.
    comparable = not given or given.timer in (None, measurement.timer)
    if not (reference_us and candidate.time_us and comparable):
        return "fail", reference_us
    within = round(candidate.time_us / reference_us, 9) <= gate.tolerance
    return "pass" if within else "fail", reference_us


def _tier_caveats(
    best: Result, results: list[Result], floor: Floor, measurement: Measurement
) -> dict[str, bool]:
    assert best.time_us
    headroom = best.time_us / floor.us
    kind = measurement.platform.device.kind
    between = Z_95 * process_noise(kind, measurement.timer, best.time_us)
    noise = math.hypot(best.noise or 0, between)
    return {
        "incumbent_failed": any(each.status in BAD_STATUSES for each in results),
        # No library could move a T4.
        "upper_bound": bool(measurement.patterns.untried)
        or (bool(measurement.missing_libraries) and tier_of(headroom) != "T4"),
        "wrong_floor": headroom < (_FAR_BELOW_ON_CPU if kind == "cpu" else FAR_BELOW_FLOOR),
        "below_floor": headroom < 1,
        "near_boundary": tier_of(headroom / (1 + noise)) != tier_of(headroom * (1 + noise)),
        "launch_bound": best.busy_us is not None and best.busy_us < BUSY_SHARE * best.time_us,
    }


def _conditions(result: Result, measurement: Measurement) -> dict[str, bool]:
    states = [state for timing in result.timings for state in timing.states]
    return {
        # A median is moved only by what happened to half of the readings.
        "throttled": bool(states) and 2 * sum(bool(s.throttling) for s in states) >= len(states),
        "shared_gpu": any(state.shared for state in states),
        "cpu": measurement.platform.device.kind == "cpu",
    }
