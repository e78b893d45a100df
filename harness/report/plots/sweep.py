"""A sweep's time and headroom against shape, with the floor and the tiers."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from harness.analysis.compare.pairing import UNSET
from harness.core.logged import task_title
from harness.core.logged_run import LoggedRun
from harness.core.run import Run
from harness.core.tiers import TIER_FROM
from harness.report.listing import varying_params
from harness.report.plots.chart import COLOURS, Axis, Band, Series, Spot, chart_svg

# Beyond any time that is plotted, so the outer tiers reach the chart's edge.
_EDGES = (1e-4, *sorted(TIER_FROM.values()), 1e7)
_TIERS = ("T4", *sorted(TIER_FROM, key=TIER_FROM.__getitem__))

Groups = dict[str, list[Run]]


def sweep_plots(runs: Sequence[Run]) -> dict[str, str]:
    """Returns a sweep's plots by file name.

    Points that share no axis of their own are set against their floors.
    """
    runs = [run for run in runs if run.floor_us]
    if len(runs) < 2:
        return {}
    key, groups = _arranged(runs)
    places = [run.metrics[key] for run in runs]
    by_shape = key != "floor_us"
    title = key.removeprefix("shape.") if by_shape else "floor µs"
    x = Axis(title, min(places) / 1.3, max(places) * 1.3, places if by_shape else ())
    where = ", ".join(dict.fromkeys(LoggedRun.of(run).place for run in runs))
    tasks = set(map(task_title, runs))
    subject = tasks.pop() if len(tasks) == 1 else f"{len(runs)} points"

    def spots(group: Sequence[Run], metric: str) -> list[Spot]:
        return sorted((r.metrics[key], r.metrics[metric]) for r in group if metric in r.metrics)

    def lines(metric: str, mark: str, line: str, label: Callable[[str], str]) -> list[Series]:
        return [
            Series(plotted, label(name), COLOURS[index], line if by_shape else "", mark)
            for index, (name, group) in enumerate(groups.items())
            if (plotted := spots(group, metric))
        ]

    def timed(metric: str) -> list[Series]:
        best = lines(metric, "dot", "solid", lambda name: name or "best incumbent")
        own = lines(f"candidate.{metric}", "ring", "solid", lambda name: "" if best else name)
        return [*best, *own, Series([], "candidate", mark="ring")] if own else best

    times, floors = timed("time_us"), [spots(group, "floor_us") for group in groups.values()]
    # Bands can follow only one floor.
    shared = [(x.low, x.low), (x.high, x.high)] if not by_shape else _one_line(floors)
    if times and shared:
        times.append(Series(shared, "floor", line="dashed", mark=""))
    elif times:
        times += [
            *lines("floor_us", "", "dashed", lambda _: ""),
            Series([], "floor", line="dashed", mark=""),
        ]
    else:
        times, shared = lines("floor_us", "dot", "dashed", lambda name: name or "floor"), []
    values = [us for each in times for _, us in each.spots]
    y = Axis("µs", min(values) / 1.3, max(values) * 1.3)
    what = "Time" if any(run.timed for run in runs) else "Floor"
    plots = {"time.svg": chart_svg(f"{what} of {subject}", where, x, y, times, _bands(shared))}

    if headrooms := timed("headroom"):
        values, ones = (
            [h for each in headrooms for _, h in each.spots],
            [(x.low, 1.0), (x.high, 1.0)],
        )
        y = Axis("headroom, time over floor", min(1, *values) / 1.2, max(10, *values) * 1.3)
        headrooms.append(Series(ones, "floor", line="dashed", mark=""))
        plots["headroom.svg"] = chart_svg(
            f"Headroom of {subject}", where, x, y, headrooms, _bands(ones)
        )
    return plots


def _arranged(runs: Sequence[Run]) -> tuple[str, Groups]:
    """Returns the metric for the horizontal axis, and by label the runs of each line."""
    sizes = [k for k in runs[0].metrics if k.startswith("shape.")]
    sizes = [k for k in sizes if all(run.metrics.get(k, 0) > 0 for run in runs)]
    counts = {key: len({run.metrics[key] for run in runs}) for key in sizes}
    settings = ["dtype", *varying_params(runs)]
    if max(counts.values(), default=0) > 1:
        key = max(counts, key=counts.__getitem__)
        dims = dict.fromkeys(k for run in runs for k in run.params if k.startswith("shape."))
        # A size that moves with the axis is no reason for another line.
        free = [
            d for d in dims if len({(r.params[key], r.params.get(d)) for r in runs}) > counts[key]
        ]
        groups = _grouped(runs, [*free, *settings])
        if len(groups) <= len(COLOURS) and len(groups) < len(runs):
            return key, groups
    for keys in (settings, []):
        if len(groups := _grouped(runs, keys)) <= len(COLOURS):
            return "floor_us", groups
    by_bound: Groups = defaultdict(list)
    for run in runs:
        by_bound[f"bound: {run.bound or 'given'}"].append(run)
    return "floor_us", by_bound


def _grouped(runs: Sequence[Run], keys: Sequence[str]) -> Groups:
    varying = [key for key in keys if len({run.params.get(key) for run in runs}) > 1]
    several = len(set(map(task_title, runs))) > 1
    groups: Groups = defaultdict(list)
    for run in runs:
        # A task that lacks a size has no default for it.
        own = (key for key in varying if key in run.params or not key.startswith("shape."))
        words = [f"{key.rpartition('.')[2]}={run.params.get(key, UNSET)}" for key in own]
        groups[" ".join([task_title(run), *words] if several else words)].append(run)
    return groups


def _one_line(lines: list[list[Spot]]) -> list[Spot]:
    every = sorted(set(itertools.chain(*lines)))
    return every if len(every) == len(dict(every)) else []


def _bands(floor: Sequence[Spot]) -> list[Band]:
    edges = [[(at, us * factor) for at, us in floor] for factor in _EDGES]
    pairs = zip(itertools.pairwise(edges), _TIERS, strict=True)
    return [Band(lower, upper, tier) for (lower, upper), tier in pairs if floor]
