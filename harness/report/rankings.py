"""Rankings side by side: an old and a new one, or those of one model at several shapes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from harness.analysis.regions import kept_regions, to_gain_us
from harness.core.figures import digits
from harness.core.logged_sweeps import LoggedRanking, LoggedRegion
from harness.core.run import Run
from harness.system.text import shortened

Ranking = tuple[Run, Sequence[Run]]
_WIDTH = 60  # of the modules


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


def _pairing_key(run: LoggedRegion) -> tuple[str, str]:
    """Returns a region's kind and its modules, since its number follows the shape."""
    return re.sub(r"_\d+$", "", run.region), run.modules


def over_shapes(rankings: Mapping[str, Ranking]) -> tuple[list[str], list[list[str]], str]:
    """Returns headers and rows with a column for each named ranking, and what the cells mean."""
    is_timed = all(LoggedRanking.of(parent).regions_us for parent, _ in rankings.values())
    cells: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(dict)
    for name, (_, runs) in rankings.items():
        own = kept_regions(runs)
        times_us = [run.over_all_calls(run.eager_us if is_timed else run.floor_us) for run in own]
        whole_us = sum(times_us) or 1
        for run, time_us in zip(own, times_us, strict=True):
            cell = cells[_pairing_key(run)].setdefault(name, [0, 0])
            cell[0] += time_us / whole_us
            cell[1] += to_gain_us(run) / whole_us

    def text(share: float, gain: float) -> str:
        return f"{share:.0%} ({gain:.0%})" if is_timed else f"{share:.0%}"

    ordered = sorted(cells.items(), key=lambda each: -max(e[is_timed] for e in each[1].values()))
    rows = [
        [kind, *(text(*own[e]) if e in own else "" for e in rankings), shortened(modules, _WIDTH)]
        for (kind, modules), own in ordered
    ]
    meaning = "A region's share of the eager time, and in brackets the share that could be gained."
    return (
        ["region", *rankings, "modules"],
        rows,
        meaning if is_timed else "A region's share of the floors.",
    )


def side_by_side(old: Ranking, new: Ranking) -> tuple[list[str], list[list[str | float | None]]]:
    """Returns the headers and rows that compare two rankings."""
    parents = [LoggedRanking.of(parent) for parent, _ in (old, new)]
    is_timed = all(each.regions_us for each in parents)
    word = "best" if is_timed else "floor"
    sums: dict[tuple[str, str], list[float | None]] = defaultdict(lambda: [None, None])
    for side, (_, runs) in enumerate((old, new)):
        for run in kept_regions(runs):
            if (call_us := run.time_us if is_timed else run.floor_us) is not None:
                both = sums[_pairing_key(run)]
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
