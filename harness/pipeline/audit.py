"""Sizes a folder of tasks without a GPU."""

import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness.core.ceilings import Ceilings, from_datasheet
from harness.core.logged import run_of
from harness.core.measurement import Measurement
from harness.core.point import Point
from harness.core.request import Hardware, Request
from harness.core.run import Run
from harness.core.sizing import Sizing
from harness.core.verdict import verdict_of
from harness.pipeline.entries import failed_entry, measured_entry, now_ms
from harness.pipeline.executors.local import in_turn
from harness.pipeline.expand import at_path, tasks_in
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import run_sweep
from harness.pipeline.sweep_kind import SweepKind
from harness.runner.pools import DEFAULT_POOL
from harness.runner.sizing import size_all
from harness.system.errors import unknown
from harness.system.files import absolute, task_name
from harness.system.observer import Observer
from harness.tracking.journal import Entry
from harness.tracking.sweeps import Plan

# A worker's first task pays for torch's lazy imports, so it takes several.
_MOST_IN_A_BATCH = 100
# So a further worker is worth starting only for this many tasks.
_TASKS_A_LANE = 40
_MOST_LANES = 4
_TAG = "audit"
AUDIT = SweepKind(
    recognises=lambda parent: _TAG in parent.tags,
    why_no_resume="is an audit. Run the audit again.",
    can_replay=False,
)


@dataclass(frozen=True)
class Audited:
    request: Request
    sizing: Sizing
    measurement: Measurement  # the ceilings, and no trials

    @property
    def tags(self) -> dict[str, str]:
        if self.sizing.spec is None:
            status = "failed" if self.sizing.applies else "not_applicable"
            return {"status": status, "error": self.sizing.error}
        sizing = self.sizing
        tags = {
            "grow.dim": sizing.growth.dim if sizing.growth else "",
            "flaws": ",".join(sizing.flaws),
            "flaws.unsearched": sizing.unsearched,
            **{f"flaws.{name}": why for name, why in sizing.flaws.items()},
        }
        return {key: text for key, text in tags.items() if text}

    @property
    def metrics(self) -> dict[str, float]:
        growth = self.sizing.growth
        figures = (growth.size, growth.floor_us, growth.tensor_bytes) if growth else ()
        names = "grow.size", "grow.floor_us", "grow.bytes"
        return {name: float(value) for name, value in zip(names, figures, strict=False) if value}

    def as_run(self) -> Run:
        spec, task = self.sizing.spec, self.request.task
        if spec is None:
            params = {"task": task.name, "task.path": str(task.path)}
            return Run(name=task.name, params=params, tags=self.tags)
        run = run_of(spec, self.measurement, verdict_of(spec, self.measurement))
        return dataclasses.replace(
            run, metrics=run.metrics | self.metrics, tags=run.tags | self.tags
        )


def paths_named(words: Sequence[str], request: Request, observer: Observer) -> list[Path]:
    """Returns the paths of the tasks to audit.

    `words` are an optional folder, and then tasks by name or by path.
    """
    root, names = Path.cwd(), list(words)
    if names and Path(names[0]).is_dir():
        first = absolute(names[0])
        # A task's own folder is one of the tasks that are named, and not where to look for them.
        is_a_task = names[1:] and tasks_in(first, request, observer) == [first]
        # Nor is it where to look for paths that lie elsewhere.
        others = (
            absolute(each)
            for each in names[1:]
            if not (first / each).exists() or Path(each).is_absolute()
        )
        is_beside = any(not each.is_relative_to(first) and each.is_dir() for each in others)
        if not (is_a_task or is_beside):
            root, names = first, names[1:]
    if not names:
        return tasks_in(root, request, observer)
    paths: list[Path] = []
    known: list[Path] = []
    for name in names:
        if (root / name).exists():
            paths += tasks_in(absolute(root / name), request, observer)
            continue
        known = known or tasks_in(root, request, observer)
        if not (matches := [path for path in known if task_name(path) == name]):
            raise unknown("task", name, map(task_name, known))
        paths += matches
    return list(dict.fromkeys(paths))


def audit(
    paths: Sequence[Path], request: Request, observer: Observer, quality: bool = False
) -> list[Audited]:
    """Sizes the task at each path. `request` has the settings that the tasks share."""
    hardware = request.hardware
    if hardware.is_datasheet:
        ceilings = from_datasheet(hardware)
    else:
        ceilings = DEFAULT_POOL.ceilings_for(request.env, hardware, observer)
    requests = {str(path): at_path(request, path) for path in paths}
    sizings = _size_in_lanes(requests, request, ceilings, quality, observer)
    measurement = Measurement(
        DEFAULT_POOL.platform_for(request.env, Hardware("cpu"), observer), ceilings
    )
    return [Audited(each, sizings[key], measurement) for key, each in requests.items()]


def _size_in_lanes(
    requests: dict[str, Request],
    shared: Request,
    ceilings: Ceilings,
    quality: bool,
    observer: Observer,
) -> dict[str, Sizing]:
    lanes = min(len(os.sched_getaffinity(0)), _MOST_LANES, 1 + len(requests) // _TASKS_A_LANE)
    environment = DEFAULT_POOL.environment_for(shared.env, observer)
    items, sizings = list(requests.items()), dict[str, Sizing]()
    step = max(1, min(_MOST_IN_A_BATCH, len(items) // (2 * lanes) if lanes > 1 else len(items)))

    def size(start: int) -> None:
        batch = dict(items[start : start + step])
        sizings.update(size_all(environment, batch, ceilings, quality, observer))
        observer.sweeping(len(sizings), len(items))

    threads = ThreadPoolExecutor(lanes)
    try:
        list(threads.map(size, range(0, len(items), step)))
    except BaseException:
        threads.shutdown(wait=False, cancel_futures=True)
        environment.interrupt()
        raise
    finally:
        threads.shutdown()
    return sizings


def log_audit(audited: Sequence[Audited], pipeline: Pipeline) -> list[Run]:
    """Logs an audit as a sweep of projected runs, and returns those runs."""
    by_path = {each.request.task.path: each for each in audited}

    def entry_of(point: Point) -> Entry:
        assert point.request
        task = by_path[point.request.task.path]
        if task.sizing.spec is None:
            return failed_entry(point, task.sizing.error, now_ms())
        entry = measured_entry(point, task.sizing.spec, task.measurement, {}, now_ms())
        metrics = entry.run.metrics | task.metrics
        return Entry(dataclasses.replace(entry.run, metrics=metrics), entry.files)

    points = [Point({"sweep": "audit"}, each.request, tags=each.tags) for each in audited]
    return run_sweep(pipeline, AUDIT, Plan(tuple(points)), {_TAG: "true"}, in_turn(entry_of))[1]
