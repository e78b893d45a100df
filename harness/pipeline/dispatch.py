"""Carries out a Launch: picks the crew for a sweep, or the device for one run, or resumes."""

import dataclasses
import shlex
from collections.abc import Sequence

from harness.config.placement import Launch, split_launch
from harness.core.point import Point
from harness.core.run import Run
from harness.pipeline.executors.local import Crew, in_turn, side_by_side
from harness.pipeline.run import Launcher
from harness.pipeline.sweep import Swept, resume_sweep, run_sweep
from harness.runner.pools import HERE, Station, stations_for
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.tracking.finding import find_run
from harness.tracking.sweeps import Book, Plan


def run_one(launcher: Launcher, launch: Launch, point: Point) -> Run:
    if launch.slurm is not None:
        return run_many(launcher, launch, [point], {})[1][0]
    return launcher.run(point, _stations(launcher, launch, [point])[0])


def run_many(
    launcher: Launcher, launch: Launch, points: Sequence[Point], tags: dict[str, str]
) -> Swept:
    plan = Plan(tuple(points), launch.words)
    return run_sweep(launcher, plan, tags, _crew(launcher, launch, points))


def resume(launch: Launch, overrides: Sequence[str], trust: bool, observer: Observer) -> Swept:
    """`overrides` may repeat the sweep's own. Of new ones, only timeout_s is taken."""
    records, found = find_run(launch.resume or "", observer.warn)
    if not found.is_sweep:
        fix = f"Its sweep is {found.tags['sweep']}." if "sweep" in found.tags else "Replay it."
        raise BadInput(f"run {found.run_id} is not a sweep. {fix}")
    if "audit" in found.tags:
        raise BadInput(f"sweep {found.run_id} is an audit. Run the audit again.")
    if not records.journal.has(found.journal_id):
        raise BadInput("this sweep was run from another home. Resume it there, or import it first.")
    book = Book(records.journal, records.journal.run(found.journal_id))
    if not (trust or records.journal.is_own(found.journal_id)):
        plan_file = records.journal.artifacts(found.journal_id) / "plan.json"
        raise BadInput(f"this sweep is someone else's. Read {plan_file}, then add --trust.")
    plan = book.plan()
    points = [_with(point, overrides, found) for point in plan.points]
    launch = launch if launch.words else split_launch(plan.launch)[0]
    launcher = Launcher(observer, records)
    return resume_sweep(launcher, book, points, _crew(launcher, launch, points))


def _with(point: Point, overrides: Sequence[str], sweep: Run) -> Point:
    typed, request = f" {sweep.tags.get('arguments', '')} ", point.request
    new = [word for word in overrides if f" {shlex.quote(word)} " not in typed]
    for key, _, text in (word.partition("=") for word in new):
        if key != "timeout_s" or not text.replace(".", "", 1).isdecimal():
            raise BadInput(
                f"a resumed sweep keeps its settings, and {key}={text} is not among them."
            )
        request = request and dataclasses.replace(request, timeout_s=float(text))
    return dataclasses.replace(point, request=request)


def _stations(launcher: Launcher, launch: Launch, points: Sequence[Point]) -> list[Station]:
    requests = [point.request for point in points if point.request]
    return stations_for(launch.devices, requests, launcher.observer) if launch.devices else [HERE]


def _crew(launcher: Launcher, launch: Launch, points: Sequence[Point]) -> Crew:
    if launch.slurm is not None:
        from harness.pipeline.executors.slurm import on_slurm

        return on_slurm(launcher, launch.slurm)
    stations = _stations(launcher, launch, points)
    return in_turn(launcher.measure) if stations == [HERE] else side_by_side(launcher, stations)
