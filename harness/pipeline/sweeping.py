"""Runs many points under one parent run."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from harness.comparison.scores import scores_of
from harness.model.errors import BadInput
from harness.model.point import Point
from harness.model.run import Run
from harness.pipeline.entries import failed_entry, now_ms
from harness.pipeline.launcher import Launcher
from harness.tracking.journal import Entry, new_id

Measure = Callable[[Point], Entry]


def run_sweep(
    launcher: Launcher,
    points: Sequence[Point],
    tags: dict[str, str],
    measure: Measure | None = None,
) -> tuple[Run, list[Run]]:
    """The parent, and a run for each point. If every point is bad input, nothing is logged."""
    parent = Run(
        run_id=new_id(),
        name=_name(points),
        experiment=next(point.request.experiment for point in points if point.request),
        started_ms=now_ms(),
        tags={"kind": "sweep", **tags},
    )
    held: list[Entry] = []  # refusals wait until one point has turned out usable
    logs: list[Future[Run]] = []  # the parent's comes first
    try:
        # A point is logged while the next one starts. Leaving this block waits for them all.
        with ThreadPoolExecutor(1) as logger:
            for done, point in enumerate(points):
                launcher.observer.sweeping(done, len(points))
                entry, refused = _attempt(measure or launcher.measure, point, parent)
                held.append(entry)
                if logs or not refused:
                    if logs:
                        logs[-1].result()  # a journal that cannot be written stops the sweep
                    due = held if logs else [Entry(parent), *held]
                    logs += [logger.submit(launcher.log, each) for each in due]
                    held = []
                if "cpu" in entry.run.caveats:
                    logs[-1].result()  # logging would compete with the next timing
    finally:
        runs = [log.result() for log in logs[1:]]
        if logs:
            parent = launcher.records.update(
                _closed(parent, runs, len(points)), _artifacts(launcher, parent, runs)
            )
    if not logs:
        raise BadInput(held[0].run.tags["error"])
    return parent, runs


def _name(points: Sequence[Point]) -> str:
    """Such as "sweep gemm over task.shape.m, hardware"."""
    first = points[0].settings
    varied = [key for key in first if any(p.settings.get(key) != first[key] for p in points)]
    tasks = {point.request.task.name for point in points if point.request}
    named = {point.settings.get("sweep") for point in points}
    if len(named) == 1 and (name := named.pop()):
        return f"sweep {name}"
    over = f"over {', '.join(varied)}" if varied else ""
    return " ".join(filter(None, ["sweep", *(tasks if len(tasks) == 1 else ()), over]))[:200]


def _attempt(measure: Measure, point: Point, parent: Run) -> tuple[Entry, bool]:
    """The point's entry, and whether it was refused."""
    point = dataclasses.replace(point, tags=point.tags | {"sweep": parent.run_id})
    try:
        return measure(point), False
    except BadInput as error:
        run = failed_entry(point, str(error), now_ms()).run
        return Entry(dataclasses.replace(run, experiment=parent.experiment)), True


def _artifacts(launcher: Launcher, parent: Run, runs: list[Run]) -> dict[str, bytes]:
    # These need rich, which the drop-in scripts do without.
    from harness.report.page import report_html
    from harness.report.plots.sweep import sweep_plots

    page = report_html(parent.name, runs, launcher.records.measurement)
    texts = sweep_plots(runs) | {"report.html": page}
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def _closed(parent: Run, runs: list[Run], total: int) -> Run:
    failed = sum(run.status == "failed" for run in runs)
    error = f"{failed} of {total} points failed" if failed else None
    if len(runs) < total:
        error = f"stopped after {len(runs)} of {total} points"
    tags = {"status": "failed", "error": error} if error else {"status": "ok"}
    metrics = {"points": float(len(runs)), "failed_points": float(failed)}
    scores = scores_of(runs)
    if len(scores) == 1 and len(scores[0].runs) == total and (mean := scores[0].geometric_mean):
        worst = scores[0].worst.metrics["candidate.speedup"]
        metrics |= {"candidate.speedup_geomean": mean, "candidate.speedup_worst": worst}
    return dataclasses.replace(parent, ended_ms=now_ms(), metrics=metrics, tags=parent.tags | tags)
