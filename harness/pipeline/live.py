"""Ranks a model that lives in the caller's process. Its regions are measured in workers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from harness.core.device import IDLE_CALLER
from harness.core.events import Event
from harness.core.point import Point
from harness.core.request import Env, Hardware, TaskRequest
from harness.engine.live.model import LiveModel
from harness.pipeline.executors.local import in_turn
from harness.pipeline.rank import rankable, run_ranking
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import Swept
from harness.runner.describe import has_tf32
from harness.runner.device_lock import holding_device
from harness.runner.pools import DEFAULT_POOL, DevicePool, is_projected, only_gpu
from harness.system.errors import BadInput


def rank_live(
    pipeline: Pipeline, model: Callable[..., Any], inputs: tuple[Any, ...], point: Point
) -> Swept:
    live, request, observer = LiveModel(model, inputs), rankable(point), pipeline.observer
    typed = [
        key for key in point.settings if key.split(".")[0] == "task" and key != "task.allow_tf32"
    ]
    if typed or request.env != Env():
        raise BadInput("a live model takes no task or env settings. It is ranked as it is.")
    request = dataclasses.replace(request, task=TaskRequest(allow_tf32=request.task.allow_tf32))
    if live.where.type == "cpu" and request.hardware.name == "auto":
        request = dataclasses.replace(request, hardware=Hardware("cpu"))
    with contextlib.ExitStack() as stack:
        pool = DEFAULT_POOL
        if live.where.type == "cuda":
            pool = DevicePool(only_gpu(live.where.index) | {IDLE_CALLER: "1"})
            stack.callback(pool.warm.close)
        platform = pool.platform_for(request.env, request.hardware, observer)
        timed, device = not is_projected(request.hardware, platform), platform.device
        if timed and device.kind != live.where.type:
            raise BadInput(f"the model is on {live.where}, and would be timed on {device.name}.")
        pipeline.wait_for_store()
        events: list[Event] = []
        with holding_device(device, observer):
            live.survey(request, has_tf32(request.hardware, device), timed, events.append)
        executor = in_turn(functools.partial(pipeline.measure, pool=pool))
        return run_ranking(pipeline, events, platform, {}, executor)
