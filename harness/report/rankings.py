"""Two rankings side by side."""

import re
from collections import defaultdict
from collections.abc import Sequence

from harness.analysis.regions import total
from harness.core.figures import digits
from harness.core.run import Run

Ranking = tuple[Run, Sequence[Run]]
_OF_THE_MODEL = {
    "model_us": "model, eager",
    "model_compiled_us": "model, compiled",
    "applied_us": "model, applied",
    "regions_us": "all regions, eager",
    "switch_us": "all regions, switch",
    "kernel_us": "all regions, kernel",
    "regions_floor_us": "all regions, floor",
}


def side_by_side(old: Ranking, new: Ranking) -> tuple[list[str], list[list[str | float | None]]]:
    """Regions pair by their kind and their modules, since their numbers follow the shape."""
    is_timed = all("regions_us" in ranking.metrics for ranking, _ in (old, new))
    metric, word = ("time_us", "best") if is_timed else ("floor_us", "floor")
    sums: dict[tuple[str, str], list[float | None]] = defaultdict(lambda: [None, None])
    for side, (_, runs) in enumerate((old, new)):
        for run in (each for each in runs if metric in each.metrics):
            both = sums[re.sub(r"_\d+$", "", run.params["region"]), run.tags["modules"]]
            both[side] = (both[side] or 0) + total(run, metric)
    ordered = sorted(sums.items(), key=lambda each: -max(filter(None, each[1])))
    found = [
        (label, "", old[0].metrics.get(key), new[0].metrics.get(key))
        for key, label in _OF_THE_MODEL.items()
    ]
    found += [(f"{kind}, {word}", modules, a, b) for (kind, modules), (a, b) in ordered]
    rows: list[list[str | float | None]] = [
        [label, modules, a, b, b / a if a and b else None]
        for label, modules, a, b in found
        if a or b
    ]
    return ["over all calls", "modules", "old µs", "new µs", "new/old"], rows


def as_texts(rows: list[list[str | float | None]]) -> list[list[str]]:
    return [[each if isinstance(each, str) else digits(each) for each in row] for row in rows]
