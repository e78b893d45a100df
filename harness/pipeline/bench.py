"""A run that is made in the caller's own process."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from harness.core.codec import to_json
from harness.core.logged import run_of
from harness.core.measurement import Measurement
from harness.core.point import Point
from harness.core.request import Hardware, Incumbents, Request, TaskRequest
from harness.core.run import Run
from harness.core.verdict import verdict_of
from harness.engine.live.function import NAME, LiveFunction, function_at
from harness.pipeline.entries import described, now_ms
from harness.pipeline.kernel_forms import reference_to
from harness.pipeline.run import Pipeline
from harness.runner.ceilings import measured_ceilings
from harness.runner.device_lock import holding_device
from harness.system.folders import cache_folder
from harness.system.observer import Observer
from harness.system.provenance import harness_tags
from harness.tracking.journal import Entry, new_id


def kernel_named(kernel: str | os.PathLike[str]) -> Callable[..., Any]:
    """Loads a file, package.module:function or source text into this process."""
    return function_at(reference_to(kernel), cache_folder())


def bench_run(
    function: Callable[..., Any],
    inputs: tuple[Any, ...],
    reference: Callable[..., Any] | None,
    log: bool,
    observer: Observer,
) -> Run:
    started_ms, own = now_ms(), LiveFunction(function, inputs, reference)
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    spec = own.spec(Request(TaskRequest(name), Hardware("auto"), Incumbents(NAME)))
    platform, needed = own.platform, spec.work.precisions
    ceilings = measured_ceilings(
        own.calibrate, cache_folder(), platform, spec.request.hardware, observer, needed
    )
    with holding_device(platform.device, observer):
        measurement = Measurement(platform, ceilings, (own.trial(spec),))
    run = run_of(spec, measurement, verdict_of(spec, measurement))
    # It has no stored code, and one function's time says nothing of torch's best.
    tags = {k: v for k, v in run.tags.items() if not k.startswith(("torch_", "source."))}
    metrics = {key: value for key, value in run.metrics.items() if key != "torch_headroom"}
    run = dataclasses.replace(run, tags=tags, metrics=metrics, started_ms=started_ms)
    if not log:
        return run
    pipeline = Pipeline(observer)
    pipeline.wait_for_store()
    point = pipeline.situated(Point(request=spec.request))
    assert point.request
    run = dataclasses.replace(
        run,
        run_id=new_id(),
        experiment=point.request.experiment,
        ended_ms=now_ms(),
        tags=run.tags | harness_tags() | point.tags,
    )
    texts = {"measurement.json": to_json(measurement), "graph.txt": own.count.listing()}
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    return pipeline.records.log(Entry(described(run, can_replay=False), files))
