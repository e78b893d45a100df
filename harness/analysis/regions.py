"""Sums over a model's regions, and the kernel that each should get."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.core.logged_sweeps import LoggedRanking, LoggedRegion
from harness.core.measurement import Measurement
from harness.core.regions import LEFT_TO_INDUCTOR
from harness.core.request import OF_TORCH
from harness.core.results import results_of
from harness.core.run import Run
from harness.core.statistics import THRESHOLD_PCT
from harness.core.verdict import BUSY_SHARE

# Regions that together take no more of the eager time than this cannot change the ranking.
_MINOR_SHARE = 0.01
# A CUDA graph reads its inputs from fixed addresses, and in a model those change.
_GRAPHS = ("rewritten.graph", "max_autotune_graphs")


@dataclass(frozen=True)
class Choice:
    """What runs in a region."""

    region: str
    calls: int
    kernel: str  # an implementation's name, or a file
    eager_us: float = 0  # 0 for a region without a time
    time_us: float = 0
    left_us: float = 0  # when it is left to Inductor, or else eager's


def minor_among(totals_us: Mapping[str, float]) -> set[str]:
    """Returns the regions that are too small to change the ranking.

    `totals_us` has each region's eager time over all its calls.
    """
    minor, left_us = set(), _MINOR_SHARE * sum(totals_us.values())
    for name in sorted(totals_us, key=totals_us.__getitem__):
        if (left_us := left_us - totals_us[name]) >= 0:
            minor.add(name)
    return minor


@dataclass(frozen=True)
class Contest:
    """Two cuts of the same operators: with a pattern as one region, and with it split up."""

    pattern: str  # its region's name
    kept: list[LoggedRegion]
    other: list[LoggedRegion]
    is_split: bool  # the one that is kept


def cut_us(regions: Sequence[LoggedRegion]) -> float:
    """Returns the best times of a cut's regions together, or infinity if any has none."""
    times = [each.over_all_calls(each.time_us) or math.inf for each in regions]
    return sum(times) if times else math.inf


def contests_in(runs: Sequence[Run]) -> list[Contest]:
    """Decides each pair of cuts. The pattern stays whole unless the other cut beats that."""
    regions, contests = [LoggedRegion.of(run) for run in runs], []
    for name in dict.fromkeys(each.cut_of for each in regions if each.cut_of):
        whole, split = (
            [each for each in regions if (each.cut_of, each.cut_way) == (name, way)]
            for way in ("whole", "split")
        )
        # A ranking that was cut short may lack regions of either cut.
        is_complete = all(len(cut) == each.cut_regions for cut in (whole, split) for each in cut)
        is_split = bool(whole) and is_complete and beats(cut_us(split), cut_us(whole))
        contests.append(Contest(name, *((split, whole) if is_split else (whole, split)), is_split))
    return contests


def kept_regions(runs: Sequence[Run]) -> list[LoggedRegion]:
    """Returns the regions that add up to the model: of two cuts, only those of the faster."""
    dropped = {each.region for contest in contests_in(runs) for each in contest.other}
    return [each for each in map(LoggedRegion.of, runs) if each.region not in dropped]


def to_gain_us(run: LoggedRegion) -> float:
    return (run.switch_us or 0) + (run.new_kernel_us or 0)


def in_rank_order(runs: Sequence[Run]) -> list[LoggedRegion]:
    """Sorts the kept regions by the time to gain, and a trace's by their time in it.

    Projected ones have only their floors. Of one that has no floor, all its time might be gained.
    """

    def key(run: LoggedRegion) -> tuple[float, ...]:
        most_us = run.over_all_calls(run.eager_us) if run.why_no_task else to_gain_us(run)
        return run.trace_us or 0, most_us, run.over_all_calls(run.floor_us)

    return sorted(kept_regions(runs), key=key, reverse=True)


def sums_of(runs: Sequence[Run], model_us: float | None = None) -> dict[str, float]:
    """Returns the metrics of a ranking's parent that are sums over its regions.

    Regions that take longer alone than in the model save less there, in proportion.
    """
    regions = kept_regions(runs)
    sums = {
        "regions_us": sum(run.over_all_calls(run.eager_us) for run in regions),
        "regions_floor_us": sum(run.over_all_calls(run.floor_us) for run in regions),
        "flops": sum(run.over_all_calls(run.flops) for run in regions),
    }
    share = min(1, model_us / sums["regions_us"]) if model_us and sums["regions_us"] else 1
    saved = {
        "switch_us": share * sum(run.switch_us or 0.0 for run in regions),
        "kernel_us": share * sum(run.new_kernel_us or 0.0 for run in regions),
    }
    return {key: us for key, us in sums.items() if us} | (saved if sums["regions_us"] else {})


def host_wait_share(ranking: LoggedRanking) -> float | None:
    """Returns the share of the model's time in which the GPU is idle, if that share is large."""
    busy_us, model_us = ranking.model_busy_us, ranking.model_us
    if busy_us and model_us and busy_us < BUSY_SHARE * model_us:
        return 1 - busy_us / model_us
    return None


def beats(time_us: float, other_us: float) -> bool:
    """Says whether the first time is less than the other by more than the noise."""
    return time_us * (1 + THRESHOLD_PCT / 100) < other_us


def winner(
    region: str, calls: int, measurement: Measurement | None, may_change: bool, trains: bool = False
) -> Choice:
    """Chooses a region's kernel: one that beats eager and Inductor, and is more than a guess.

    In a model that `trains`, only a library's can be used, since no other has a backward pass.
    """
    results = results_of(measurement) if measurement else []
    usable = [e for e in results if e.name not in _GRAPHS and not e.outcomes[0].is_guess]
    if trains:
        lacking = set(OF_TORCH) - set(LEFT_TO_INDUCTOR)
        usable = [each for each in usable if each.name.partition(".")[0] not in lacking]
    times = {each.name: each.time_us for each in usable if each.time_us}
    if "eager" not in times:
        return Choice(region, calls, "eager")
    eager_us, best = times["eager"], min(times, key=times.__getitem__)
    left_us = times.get("compile", eager_us)
    if not (may_change and beats(times[best], min(eager_us, left_us))):
        best = "compile" if may_change and beats(left_us, eager_us) else "eager"
    return Choice(region, calls, best, eager_us, times[best], left_us)
