"""Two rankings side by side."""

import re
from collections import defaultdict
from collections.abc import Sequence

from harness.analysis.regions import kept_regions
from harness.core.figures import digits
from harness.core.logged_sweeps import LoggedRanking
from harness.core.run import Run

Ranking = tuple[Run, Sequence[Run]]


def _model_times(ranking: LoggedRanking) -> dict[str, float | None]:
    return {
        "model, eager": ranking.model_us,
        "model, compiled": ranking.compiled_us,
        "model, applied": ranking.applied_us,
        "all regions, eager": ranking.regions_us,
        "all regions, switch": ranking.switch_us,
        "all regions, kernel": ranking.new_kernel_us,
        "all regions, floor": ranking.regions_floor_us,
    }


def side_by_side(old: Ranking, new: Ranking) -> tuple[list[str], list[list[str | float | None]]]:
    """Returns the headers and rows that compare two rankings.

    Regions pair by their kind and their modules, since their numbers follow the shape.
    """
    parents = [LoggedRanking.of(parent) for parent, _ in (old, new)]
    is_timed = all(each.regions_us for each in parents)
    word = "best" if is_timed else "floor"
    sums: dict[tuple[str, str], list[float | None]] = defaultdict(lambda: [None, None])
    for side, (_, runs) in enumerate((old, new)):
        for run in kept_regions(runs):
            if (call_us := run.time_us if is_timed else run.floor_us) is not None:
                both = sums[re.sub(r"_\d+$", "", run.region), run.modules]
                both[side] = (both[side] or 0) + run.over_all_calls(call_us)
    ordered = sorted(sums.items(), key=lambda each: -max(filter(None, each[1])))
    before, after = map(_model_times, parents)
    pairs = [(label, "", before[label], after[label]) for label in before]
    pairs += [(f"{kind}, {word}", modules, a, b) for (kind, modules), (a, b) in ordered]
    rows: list[list[str | float | None]] = [
        [label, modules, a, b, b / a if a and b else None]
        for label, modules, a, b in pairs
        if a or b
    ]
    return ["over all calls", "modules", "old µs", "new µs", "new/old"], rows


def as_texts(rows: list[list[str | float | None]]) -> list[list[str]]:
    return [[each if isinstance(each, str) else digits(each) for each in row] for row in rows]
