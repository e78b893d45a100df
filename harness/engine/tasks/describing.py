"""Loads a task and makes its Spec."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.core.request import Request, TaskRequest
from harness.core.settings import NO_EFFECT
from harness.core.spec import Sources, Spec
from harness.engine.graph.counting import Count
from harness.engine.tasks.loaders import loader_of, loaders
from harness.engine.tasks.loading import named_function, tasks_of
from harness.engine.tasks.models import LEFT_OUT
from harness.engine.tasks.shapes import resolve_shape
from harness.engine.tasks.sizing import NeedsData, Rules, size_task
from harness.engine.tasks.sources import locate
from harness.engine.tasks.task import OneNumber, Task
from harness.engine.tf32 import allow_tf32
from harness.system.errors import BadInput, NoFloor, explain

# About a GPU's ridge point. It only ranks shapes, which must not depend on the card.
_FLOPS_A_BYTE = 200


@dataclasses.dataclass(frozen=True)
class Description:
    spec: Spec
    task: Task
    count: Count | None  # None if its reference was not recorded


def describe_task(
    request: Request, sources: Sources, cache: Path, rules: Rules, on_cpu: bool = False
) -> tuple[Spec, Task]:
    description = description_of(request, sources, cache, rules, on_cpu)
    return description.spec, description.task


def description_of(
    request: Request, sources: Sources, cache: Path, rules: Rules, on_cpu: bool
) -> Description:
    asked = request.task
    tasks = tasks_of(sources, asked, cache)
    allow_tf32(asked.allow_tf32)
    if not rules.counts and tasks[0].lacks_work:
        raise NoFloor(f"{tasks[0].lacks_work}. Give its floor with task.floor_us.")
    with _without_a_floor(tasks[0]), _blaming(sources):
        index, shape, dtype = as_asked(tasks, asked, rules, on_cpu)
        task = tasks[index]
        sized = size_task(task, shape, dtype, rules)
    if asked.dtype not in (None, sized.dtype):
        raise BadInput(f"{asked.name} fixes its inputs as {sized.dtype}. Leave out task.dtype.")
    if asked.library:
        named_function(task, asked.library)
    work = dataclasses.replace(sized.work, floor_us=asked.floor_us)
    if not (work.flops or work.bytes or work.link_bytes or work.floor_us):
        raise BadInput(f"{asked.name} computes and moves nothing, so it has no floor.")
    warnings = (*_idle(request, sources, task), *sized.warnings, *task.names.get(LEFT_OUT, ()))
    count = sized.count if sized.steps else None
    facts = sized.tensor_bytes, index, sized.source, sized.unit, warnings
    patterns = count.patterns if count else None
    spec = Spec(request, sources, sized.dtype, shape, work, *facts, patterns=patterns)
    as_written = sized.as_written and dataclasses.replace(sized.as_written, floor_us=asked.floor_us)
    spec = dataclasses.replace(spec, work_as_written=as_written, waste=sized.waste)
    return Description(spec, task, count)


def as_asked(
    tasks: list[Task], asked: TaskRequest, rules: Rules, on_cpu: bool
) -> tuple[int, dict[str, Any], str | None]:
    """Returns which of them was asked for, its shape, and its dtype unless its file fixes that."""
    index = _chosen(tasks, asked.shapes, rules)
    task = tasks[index]
    dtype = task.dtype and (asked.dtype or task.dtype)
    if dtype and dtype not in task.dtypes:
        raise BadInput(f"{asked.name} takes {', '.join(task.dtypes)}, not {dtype}.")
    return index, resolve_shape(task.shape | (task.cpu_shape if on_cpu else {}), asked.shape), dtype


def _idle(request: Request, sources: Sources, task: Task) -> Iterator[str]:
    """Says which settings this task has no use for."""
    own = getattr(loader_of(sources.entry, sources.texts[sources.entry]), "KEYS", ())
    for key in (key for each in loaders() for key in getattr(each, "KEYS", ()) if key not in own):
        if getattr(request.task, key):
            yield f"task.{key} {NO_EFFECT} on a task of this format."
    if task.check and request.check.has_bounds:
        yield f"check {NO_EFFECT}, since the task has a check of its own."


def _chosen(tasks: list[Task], shapes: str, rules: Rules) -> int:
    if shapes.isdigit():
        if int(shapes) >= len(tasks):
            raise BadInput(f"task.shapes={shapes}, but the shapes go from 0 to {len(tasks) - 1}.")
        return int(shapes)
    if len(tasks) == 1:
        return 0
    try:
        amounts = [
            _amount(task, dataclasses.replace(rules, timed=False, device=None, tries_data=False))
            for task in tasks
        ]
    except NeedsData:
        amounts = [math.prod(n for n in task.shape.values() if type(n) is int) for task in tasks]
    return amounts.index(max(amounts))


def _amount(task: Task, rules: Rules) -> float:
    if isinstance(task.work, OneNumber):
        return float(task.work.of(task.shape))
    work = size_task(task, task.shape, task.dtype, rules).work
    return max(work.bytes, work.flops / _FLOPS_A_BYTE)


@contextlib.contextmanager
def _without_a_floor(task: Task) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        if not task.lacks_work:
            raise
        raise NoFloor(f"{task.lacks_work}, and its work could not be counted: {error}") from error


@contextlib.contextmanager
def _blaming(sources: Sources) -> Iterator[None]:
    try:
        yield
    except (BadInput, NeedsData):
        raise
    except (Exception, SystemExit) as error:
        if sources.folder is None:
            raise BadInput(str(error).partition("\n")[0]) from error
        where = locate(error, Path(sources.folder, sources.entry))
        raise BadInput(f"{where}: {explain(error)}") from error
