"""Loads a task and yields its Spec. No tensor is allocated, unless the work depends on the data."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import torch

from harness.core.codec import decode
from harness.core.request import Request
from harness.core.spec import Sources
from harness.engine.kernels.candidates import candidate_sources
from harness.engine.kernels.compiling import set_inductor_options
from harness.engine.kernels.incumbents import incumbent_names
from harness.engine.tasks.describing import describe_task
from harness.engine.tasks.loading import sources_of
from harness.engine.tasks.sizing import NeedsData, Rules
from harness.engine.timing.devices import open_device
from harness.engine.timing.timers import timer_names
from harness.engine.worker.channel import Channel
from harness.system.errors import unknown


@torch.no_grad()
def run(
    channel: Channel,
    request: Any,
    stored: Any,
    stored_candidate: Any,
    cache: str,
    on_cpu: bool,
    has_tf32: bool,
    timed: bool,
    kind: str | None,
) -> None:
    """Sends no Spec if it needs a device, and `kind` names none."""
    asked = decode(Request, request)
    _check_choices(asked)
    sources = decode(Sources, stored) if stored else sources_of(asked.task)
    candidate = decode(Sources, stored_candidate) if stored_candidate else candidate_sources(asked)
    channel.step("loading the task and counting its reference's work")
    device = open_device(kind).torch_device if kind else None
    # A built-in task's formula is tested, and counting beside it would only cost time.
    counts = not asked.hardware.is_classic and asked.task.path is not None
    with contextlib.suppress(NeedsData):
        rules = Rules(has_tf32, counts, asked.seed, device, timed)
        spec, _ = describe_task(asked, sources, Path(cache), rules, on_cpu)
        channel.send("spec", dataclasses.replace(spec, candidate=candidate))


def _check_choices(request: Request) -> None:
    for name in request.incumbent.names:
        if name not in incumbent_names():
            raise unknown("incumbent", name, incumbent_names())
    if request.timer.name not in timer_names():
        raise unknown("timer", request.timer.name, timer_names())
    set_inductor_options(request.env.inductor)
