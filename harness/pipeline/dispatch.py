"""Sends points to where a Placement says: to this machine's devices, or to Slurm."""

import dataclasses
import shlex
from collections.abc import Sequence

from harness.config.placement import Placement, split_placement
from harness.core.point import Point
from harness.core.run import SEARCH, Run
from harness.pipeline.executors.local import Executor, in_turn, side_by_side
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import Swept, resume_sweep, run_sweep
from harness.runner.pools import DEFAULT_POOL, DevicePool, pools_for
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.system.secrets import without_secret_value
from harness.tracking.finding import find_run
from harness.tracking.sweeps import Plan, SweepLog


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
    entrants: Sequence[str] = (),
) -> Swept:
    plan = Plan(tuple(points), placement.words, entrants=tuple(entrants))
    return run_sweep(pipeline, plan, tags, executor_for(pipeline, placement, points))


def resume(
    placement: Placement, overrides: Sequence[str], trust: bool, observer: Observer
) -> Swept:
    """`overrides` may repeat the sweep's own. Of new ones, only timeout_s is taken."""
    records, found = find_run(placement.resume or "", observer.warn)
    if not found.is_sweep:
        fix = f"Its sweep is {found.tags['sweep']}." if "sweep" in found.tags else "Replay it."
        raise BadInput(f"run {found.run_id} is not a sweep. {fix}")
    if "audit" in found.tags:
        raise BadInput(f"sweep {found.run_id} is an audit. Run the audit again.")
    if SEARCH in found.tags:
        raise BadInput(
            f"sweep {found.run_id} is a search. To go on with one, start it again with the same "
            "hydra.sweeper.storage and hydra.sweeper.study_name."
        )
    if not records.journal.has(found.journal_id):
        raise BadInput("this sweep was run from another home. Resume it there, or import it first.")
    sweep_log = SweepLog(records.journal, records.journal.run(found.journal_id))
    if not (trust or records.journal.is_own(found.journal_id)):
        plan_file = records.journal.artifacts(found.journal_id) / "plan.json"
        raise BadInput(f"this sweep is someone else's. Read {plan_file}, then add --trust.")
    plan = sweep_log.plan()
    points = [_with(point, overrides, found) for point in plan.points]
    placement = placement if placement.words else split_placement(plan.launch)[0]
    pipeline = Pipeline(observer, records)
    return resume_sweep(pipeline, sweep_log, points, executor_for(pipeline, placement, points))


def _with(point: Point, overrides: Sequence[str], sweep: Run) -> Point:
    typed, request = f" {sweep.tags.get('arguments', '')} ", point.request
    new = [word for word in overrides if f" {as_logged([word])} " not in typed]
    for key, _, text in (word.partition("=") for word in new):
        if key != "timeout_s" or not text.replace(".", "", 1).isdecimal():
            raise BadInput(
                f"a resumed sweep keeps its settings, and {key}={text} is not among them."
            )
        request = request and dataclasses.replace(request, timeout_s=float(text))
    return dataclasses.replace(point, request=request)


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
    pools = pools_of(pipeline, placement, points)
    return in_turn(pipeline.measure) if pools == [DEFAULT_POOL] else side_by_side(pipeline, pools)
