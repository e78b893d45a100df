"""A sweep whose points one of Hydra's sweepers chooses, from the results so far."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from harness.config.placement import Placement
from harness.config.plugins import plugin_settings, proposals, space_of
from harness.config.points import points_of
from harness.core.point import Point
from harness.core.run import SEARCH
from harness.pipeline.dispatch import as_logged, executor_for
from harness.pipeline.executors.local import Done
from harness.pipeline.expand import expanded
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import Swept, run_sweep
from harness.pipeline.sweep_kind import SweepKind
from harness.system.errors import BadInput
from harness.system.limits import require_few_points
from harness.system.secrets import without_secret_value, without_secrets
from harness.tracking.sweeps import Plan, SweepLog

SEARCHING = SweepKind(
    recognises=lambda parent: SEARCH in parent.tags,
    why_no_resume="is a search, which cannot go on. Start another, over a narrower range.",
)


def run_search(
    pipeline: Pipeline, placement: Placement, overrides: Sequence[str], config_dir: Path | None
) -> Swept:
    """Searches for a candidate's least time or, without a candidate, for the most headroom."""
    space = space_of(overrides, config_dir)
    typed = points_of([*space.fixed, *space.example], config_dir=config_dir)
    example, *more = expanded(typed, pipeline.observer)
    if more or not example.request or example.request.env.renew:
        raise BadInput("a trial is one run. Leave out named sweeps, folders and env.renew.")
    is_tuning = bool(example.request.candidate.name)
    metric, usual = ("candidate.time_us", "minimize") if is_tuning else ("headroom", "maximize")
    words = [placement.sweeper[0], f"hydra.sweeper.direction={usual}", *placement.sweeper[1:]]
    settings = plugin_settings(words).sweeper
    if getattr(settings, "storage", None):
        raise BadInput(
            "hydra.sweeper.storage cannot work: its Optuna needs an older SQLAlchemy than MLflow."
        )
    direction, trials = getattr(settings.direction, "name", settings.direction), settings.n_trials
    if direction not in ("minimize", "maximize") or trials < 1:
        raise BadInput("a search takes one direction, minimize or maximize, and one trial or more.")
    require_few_points(trials)
    inner = executor_for(pipeline, placement, [example])

    def point_for(chosen: Sequence[str]) -> Point:
        try:
            return pipeline.situated(points_of([*space.fixed, *chosen], config_dir=config_dir)[0])
        except BadInput as error:
            shown = (without_secret_value(word).partition("=") for word in chosen)
            return Point({k: v for k, _, v in shown}, refusal=without_secrets(str(error)))

    def executor(sweep_log: SweepLog, _: dict[int, Point]) -> Done:
        done = 0
        with contextlib.closing(proposals(words, space)) as batches:
            batch = next(batches, None)
            while batch is not None:
                points = dict(enumerate(map(point_for, batch), done))
                yield from inner(sweep_log, points)
                done += len(points)
                runs = map(sweep_log.latest, points)
                try:
                    batch = batches.send([run.metrics.get(metric) if run else None for run in runs])
                except StopIteration:
                    batch = None
        sweep_log.total = done  # a grid may have fewer points

    tags = {"arguments": as_logged(overrides), SEARCH: f"{direction} {metric}"}
    plan = Plan((example,) * trials, placement.words)
    return run_sweep(pipeline, SEARCHING, plan, tags, executor)
