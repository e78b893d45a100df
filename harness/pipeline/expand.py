"""Turns a folder of tasks, the shapes that a task lists, or a gate's step into points."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.analysis.gates.choosing import at_step, fits
from harness.analysis.gates.lookup import source_of, times_of
from harness.core.events import ShapesListed, TasksFound
from harness.core.jobs import FindTasks, Job, ListShapes
from harness.core.point import Point
from harness.core.request import TRACE, Env, Request
from harness.runner.interpreters import interpreter_for
from harness.runner.pools import DEFAULT_POOL
from harness.runner.workers import Report
from harness.system.errors import BadInput, Failure
from harness.system.files import task_name
from harness.system.folders import cache_folder
from harness.system.limits import require_few_points
from harness.system.observer import Observer
from harness.tracking.finding import runs_named


def expanded(points: Iterable[Point], observer: Observer) -> list[Point]:
    current = list(points)
    for expand in (_of_folder, _of_shapes, _of_step):
        current = [each for point in current for each in expand(point, observer)]
        require_few_points(len(current))
    return current


def renewed(points: list[Point], observer: Observer) -> list[Point]:
    """Builds each environment that is to be renewed, once for all its points."""
    done: list[Env] = []

    def after_renewal(point: Point) -> Point:
        request = point.request
        if not (request and request.env.renew and (request.env.pins or request.env.packages)):
            return point
        if request.env not in done:
            done.append(request.env)
            interpreter_for(request.env, cache_folder(), observer)
        env = dataclasses.replace(request.env, renew=False)
        return dataclasses.replace(point, request=dataclasses.replace(request, env=env))

    return list(map(after_renewal, points))


def tasks_in(folder: Path, request: Request, observer: Observer) -> list[Path]:
    """Returns the tasks in a folder, or the folder itself if it is one task's own."""
    report = ask_worker(FindTasks(str(folder)), request, observer)
    paths = [Path(each) for each in report.one(TasksFound).paths]
    if not paths:
        raise BadInput(f"{folder} holds no task file, grader, KernelBench problem or definition.")
    return paths


def at_path(request: Request, path: Path) -> Request:
    task = dataclasses.replace(request.task, path=str(path), name=task_name(path))
    return dataclasses.replace(request, task=task)


def _of_folder(point: Point, observer: Observer) -> list[Point]:
    request = point.request
    if not (request and request.task.path and (folder := Path(request.task.path)).is_dir()):
        return [point]
    paths = [folder] if request.task.name == TRACE else tasks_in(folder, request, observer)
    if paths == [folder]:
        return [point]
    return [Point(point.settings | {"task.path": str(p)}, at_path(request, p)) for p in paths]


def _of_shapes(point: Point, observer: Observer) -> list[Point]:
    request = point.request
    if not request or request.task.shapes != "all":
        return [point]
    try:
        listed = _listed_shapes(request, observer)
    except (BadInput, Failure):
        return [point]  # measuring it will meet the same error, and record it
    return [
        Point(point.settings | {"task.shapes": each.task.shapes}, each)
        for each in _at_each_shape(request, listed)
    ]


def _of_step(point: Point, observer: Observer) -> list[Point]:
    """Returns a point for each of the table's rows that agrees with the sizes that were given."""
    request = point.request
    if not request or request.gate.table is None or request.task.shapes != "largest":
        return [point]
    gate, task = request.gate, request.task
    find = functools.partial(runs_named, warn=observer.warn)
    try:
        rows = at_step(times_of(gate, find), gate.step, source_of(gate))
        dims = _listed_shapes(request, observer).dimensions[0]
    except (BadInput, Failure):
        return [point]  # measuring it will meet the same error, and record it
    shapes = [
        {dim: _size(row.shape[dim.lower()]) for dim in dims if dim.lower() in row.shape}
        | task.shape
        for row in rows
        if fits(row, task.shape) and (row.task or task.title).lower() == task.title.lower()
    ]
    distinct = {json.dumps(shape): shape for shape in shapes if shape != task.shape}
    return [
        Point(
            point.settings | {"task.shape": text},
            dataclasses.replace(request, task=dataclasses.replace(task, shape=shape)),
        )
        for text, shape in distinct.items()
    ] or [point]


def _size(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def benchmarks_of(request: Request, observer: Observer) -> tuple[list[Request], str | None]:
    """Returns a request for each benchmark of a contest's problem, and how their times count.

    Any other task, and a problem whose shape has been chosen, is returned as it is.
    """
    task = request.task
    if not task.path or task.shape or task.shapes != "largest":
        return [request], None
    try:
        listed = _listed_shapes(request, observer)
    except (BadInput, Failure):
        return [request], None  # measuring it will meet the same error
    if not listed.ranking_by:
        return [request], None
    return _at_each_shape(request, listed), listed.ranking_by


def _listed_shapes(request: Request, observer: Observer) -> ShapesListed:
    return ask_worker(ListShapes(request.task), request, observer).one(ShapesListed)


def _at_each_shape(request: Request, listed: ShapesListed) -> list[Request]:
    return [
        dataclasses.replace(request, task=dataclasses.replace(request.task, shapes=str(index)))
        for index in range(len(listed.dimensions))
    ]


def ask_worker(job: Job, request: Request, observer: Observer) -> Report:
    """Runs a job that needs no device, in the request's environment."""
    environment = DEFAULT_POOL.environment_for(request.env, observer)
    return environment.run(job, observer, request.timeout_s)
