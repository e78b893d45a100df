"""Ranks a model that lives in the caller's process. Its regions are measured in workers."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.core.device import IDLE_CALLER
from harness.core.events import Event
from harness.core.point import Point
from harness.core.regions import ModelTime
from harness.core.request import Env, Hardware, TaskRequest
from harness.core.run import Run
from harness.core.spec import Sources, Spec
from harness.engine.live.applying import LiveTrial
from harness.engine.live.model import LiveModel
from harness.pipeline.apply import Applied, apply
from harness.pipeline.executors.local import on_devices
from harness.pipeline.rank import rankable, run_ranking
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import Swept
from harness.runner.describe import has_tf32
from harness.runner.device_lock import holding_device
from harness.runner.pools import DEFAULT_POOL, DevicePool, is_projected, only_gpu
from harness.system.errors import BadInput, Failure


def rank_live(
    pipeline: Pipeline,
    model: Callable[..., Any],
    inputs: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    point: Point,
) -> Swept:
    live, request, observer = LiveModel(model, inputs, kwargs), rankable(point), pipeline.observer
    typed = [
        key for key in point.settings if key.split(".")[0] == "task" and key != "task.allow_tf32"
    ]
    if typed or request.env != Env():
        raise BadInput("a live model takes no task or env settings. It is ranked as it is.")
    request = dataclasses.replace(request, task=TaskRequest(allow_tf32=request.task.allow_tf32))
    if live.where.type == "cpu" and request.hardware.name == "auto":
        request = dataclasses.replace(request, hardware=Hardware("cpu"))
    with _pool_at(live.where) as pool:
        platform = pool.platform_for(request.env, request.hardware, observer)
        timed, device = not is_projected(request.hardware, platform), platform.device
        if timed and device.kind != live.where.type:
            raise BadInput(f"the model is on {live.where}, and would be timed on {device.name}.")
        pipeline.wait_for_store()
        events: list[Event] = []
        with holding_device(device, observer):
            live.survey(request, has_tf32(request.hardware, device), timed, events.append)
        return run_ranking(pipeline, events, platform, {}, on_devices(pipeline, [pool]))


def apply_live(
    pipeline: Pipeline,
    ranking: Run,
    model: Any,
    call: tuple[tuple[Any, ...], Mapping[str, Any]],
    kernels: Mapping[str, Callable[..., Any] | str],
    trust: bool,
    out: Path | None,
) -> Applied:
    """Applies a ranking to the model, in place. `call` has its inputs and its keywords."""
    functions = {name: each for name, each in kernels.items() if not isinstance(each, str)}
    live, observer = LiveTrial(model, *call, functions), pipeline.observer
    own = {
        name: e if isinstance(e, str) else _file_of(e) if out else None
        for name, e in kernels.items()
    }

    def trial(spec: Spec, package: Sources, chosen: dict[str, str]) -> dict[str, ModelTime]:
        with _pool_at(live.where) as pool:
            device = pool.platform_for(spec.request.env, spec.request.hardware, observer).device
        if (device.kind, device.name) != (live.where.type, ranking.params["device"]):
            ranked = f"its kernels won on {ranking.params['device']}"
            raise BadInput(f"{ranked}, and the model is on {live.where}. Rank it there.")
        with holding_device(device, observer):
            return live.times(spec, package, chosen, lambda event: None)

    try:
        applied = apply(pipeline, ranking, own, trust, out, trial)
    except Failure as error:
        raise BadInput(str(error)) from error
    live.ship(applied.form)
    return applied


def _file_of(function: Callable[..., Any]) -> str:
    """Returns FILE:NAME of a function that a package can import."""
    module, name = inspect.getmodule(function), getattr(function, "__name__", "")
    file = getattr(module, "__file__", None)
    if (
        not (module and file)
        or module.__name__ == "__main__"
        or vars(module).get(name) is not function
    ):
        raise BadInput(
            f"{name or function!r} cannot be written into a package. Define it at the top level "
            "of a file of its own, or leave `out` away."
        )
    return f"{file}:{name}"


@contextlib.contextmanager
def _pool_at(where: Any) -> Iterator[DevicePool]:
    """Yields the workers for the torch device that the caller's model is on."""
    if where.type != "cuda":
        yield DEFAULT_POOL
        return
    pool = DevicePool(only_gpu(where.index) | {IDLE_CALLER: "1"})
    with contextlib.closing(pool.warm):
        yield pool
