"""Sends points to where a Placement says: to this machine's devices, or to Slurm."""

import shlex
from collections.abc import Sequence

from harness.config.placement import Placement
from harness.core.point import Point
from harness.core.run import Run
from harness.pipeline.executors.local import Executor, on_devices
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import Swept, run_sweep
from harness.pipeline.sweep_kind import PLAIN
from harness.runner.pools import DEFAULT_POOL, DevicePool, pools_for
from harness.system.secrets import without_secret_value
from harness.tracking.sweeps import Plan


def as_logged(overrides: Sequence[str]) -> str:
    return shlex.join(map(without_secret_value, overrides))[:4000]


def run_one(pipeline: Pipeline, placement: Placement, point: Point) -> Run:
    if placement.slurm is not None or placement.launcher:
        return run_many(pipeline, placement, [point], {})[1][0]
    return pipeline.run(point, pools_of(pipeline, placement, [point])[0])


def run_many(
    pipeline: Pipeline,
    placement: Placement,
    points: Sequence[Point],
    tags: dict[str, str],
) -> Swept:
    plan = Plan(tuple(points), placement.words)
    return run_sweep(pipeline, PLAIN, plan, tags, executor_for(pipeline, placement, points))


def pools_of(pipeline: Pipeline, placement: Placement, points: Sequence[Point]) -> list[DevicePool]:
    requests = [point.request for point in points if point.request]
    return (
        pools_for(placement.devices, requests, pipeline.observer)
        if placement.devices
        else [DEFAULT_POOL]
    )


def executor_for(pipeline: Pipeline, placement: Placement, points: Sequence[Point]) -> Executor:
    if placement.slurm is not None:
        from harness.pipeline.executors.slurm import on_slurm

        return on_slurm(pipeline, placement.slurm)
    if placement.launcher:
        from harness.pipeline.executors.jobs import through_launcher

        return through_launcher(pipeline, placement.launcher)
    return on_devices(pipeline, pools_of(pipeline, placement, points))
