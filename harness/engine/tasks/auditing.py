"""Sizes tasks one after another. It stops early once a task has left a trace in this process."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core.ceilings import Ceilings
from harness.core.datasheets import unknown_peaks
from harness.core.events import Activity, Sink, TaskSized
from harness.core.request import Request
from harness.core.roofline import floor_of
from harness.core.sizing import Growth, Sizing
from harness.core.spec import Spec
from harness.core.tiers import OK_FROM_US
from harness.engine.tasks.describing import describe_task
from harness.engine.tasks.footprint import Footprint
from harness.engine.tasks.growing import least_growth, sparing_loops
from harness.engine.tasks.loading import sources_of
from harness.engine.tasks.sizing import Rules, size_task
from harness.engine.tasks.task import OneNumber
from harness.system.errors import BadInput, NoFloor, explain


def size_each(
    requests: dict[str, Request],
    ceilings: Ceilings,
    cache: Path,
    send: Sink,
    search: Callable[[Sizing, Path], Sizing] | None,
) -> None:
    """`search` adds a task's flaws."""
    footprint = Footprint()
    for key, request in requests.items():
        send(Activity("sizing", key))
        try:
            sizing = Sizing(*_size(request, ceilings, cache))
        except (Exception, SystemExit) as error:
            sizing = Sizing(
                error=str(error) if isinstance(error, BadInput) else explain(error),
                kind=type(error.__cause__ or error).__name__,
                applies=not isinstance(error, NoFloor),
            )
        send(TaskSized(key, sizing))
        if search and sizing.spec:
            send(Activity("looking for flaws", key))
            send(TaskSized(key, search(sizing, cache)))
        if not footprint.erase():
            return


def _size(request: Request, ceilings: Ceilings, cache: Path) -> tuple[Spec, Growth | None]:
    has_tf32 = "tf32" in (*ceilings.precisions, *unknown_peaks(ceilings.name))
    counts = not request.hardware.is_classic
    rules = Rules(has_tf32, counts, request.seed, torch.device("cpu"))
    spec, task = describe_task(request, sources_of(request.task), cache, rules)
    floor_us = floor_of(spec.work, ceilings).us
    if floor_us >= OK_FROM_US or spec.work.floor_us:
        return spec, None

    def counted(shape: dict[str, Any]) -> tuple[float, int, int]:
        # Without a device: a grown task is not to be run for real.
        meta = Rules(has_tf32, counts, tries_data=False, plans=bool(spec.work_as_written))
        sized = size_task(task, shape, task.dtype and spec.dtype, meta)
        if sized.work.estimated > spec.work.estimated and not sized.tensor_bytes:
            raise BadInput("the task does not take this shape")
        return floor_of(sized.work, ceilings).us, sized.tensor_bytes, sized.steps

    measure = sparing_loops(spec.shape, counted)
    if isinstance(declared := task.work, OneNumber):
        # Scaling the declared number is far cheaper than counting, and one count confirms it.
        us_each = floor_us / declared.of(spec.shape)
        guess = least_growth(spec.shape, floor_us, lambda shape: (us_each * declared.of(shape), 0))
        with contextlib.suppress(Exception):
            assert guess
            found = Growth(guess.dim, guess.size, *measure(spec.shape | {guess.dim: guess.size}))
            if math.isclose(found.floor_us, guess.floor_us):
                return spec, found
    return spec, least_growth(spec.shape, floor_us, measure)
