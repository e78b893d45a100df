"""Goes on with a stored sweep, of whichever kind it is."""

import dataclasses
from collections.abc import Sequence

from harness.config.placement import Placement, split_placement
from harness.core.point import Point
from harness.core.run import Run
from harness.pipeline.audit import AUDIT
from harness.pipeline.dispatch import as_logged, executor_for
from harness.pipeline.leaderboard import LEADERBOARD
from harness.pipeline.rank import RANKING
from harness.pipeline.rounds import JUDGING
from harness.pipeline.run import Pipeline
from harness.pipeline.search import SEARCHING
from harness.pipeline.sweep import Swept, resume_sweep
from harness.pipeline.sweep_kind import PLAIN
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.tracking.finding import find_run
from harness.tracking.sweeps import SweepLog

# The first that recognises a parent is its kind.
_KINDS = (AUDIT, SEARCHING, RANKING, LEADERBOARD, JUDGING, PLAIN)


def resume(
    placement: Placement, overrides: Sequence[str], trust: bool, observer: Observer
) -> Swept:
    """Measures the points of a stored sweep that are missing or have failed.

    `overrides` may repeat the sweep's own. Of new ones, only timeout_s is taken.
    """
    records, parent = find_run(placement.resume or "", observer.warn)
    if not parent.is_sweep:
        fix = f"Its sweep is {parent.tags['sweep']}." if "sweep" in parent.tags else "Replay it."
        raise BadInput(f"run {parent.run_id} is not a sweep. {fix}")
    kind = next(each for each in _KINDS if each.recognises(parent))
    if kind.why_no_resume:
        raise BadInput(f"sweep {parent.run_id} {kind.why_no_resume}")
    if not records.journal.has(parent.journal_id):
        raise BadInput("this sweep was run from another home. Resume it there, or import it first.")
    sweep_log = SweepLog(records.journal, records.journal.run(parent.journal_id))
    if not (trust or records.journal.is_own(parent.journal_id)):
        plan_file = records.journal.artifacts(parent.journal_id) / "plan.json"
        raise BadInput(f"this sweep is someone else's. Read {plan_file}, then add --trust.")
    plan = sweep_log.plan()
    points = [_with(point, overrides, parent) for point in plan.points]
    placement = placement if placement.words else split_placement(plan.launch)[0]
    pipeline = Pipeline(observer, records)
    return resume_sweep(
        pipeline, kind, sweep_log, points, executor_for(pipeline, placement, points)
    )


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
