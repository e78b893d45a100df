"""Selects stored runs, and compares them or follows them over time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.analysis.compare.changes import Comparison, Pair, compare
from harness.analysis.compare.pairing import Pairing, differing_params, pair_by, pair_runs
from harness.analysis.failures import with_failures_placed
from harness.analysis.history import LevelChange, Series, is_disturbed, series_in
from harness.analysis.summary import (
    Partial,
    Summary,
    by_short_name,
    partial_among,
    partial_of,
    summary_of,
    summary_of_sweep,
)
from harness.core.figures import counted
from harness.core.run import Run
from harness.report.listing import short_name
from harness.system.errors import BadInput
from harness.tracking.finding import find_run
from harness.tracking.records import Records
from harness.tracking.sweeps import last_attempts

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Selection:
    # For each id, or for the experiment: its home, and its runs without any sweep's parent.
    groups: list[tuple[Records, list[Run]]]
    named: list[Run]  # the run or the sweep of each id
    partial: list[Partial]  # what the sweeps among them lack

    @property
    def runs(self) -> list[Run]:
        """Every selected run, oldest first."""
        runs = {run.run_id: run for _, group in self.groups for run in group}
        return sorted(runs.values(), key=lambda run: run.started_ms)

    @property
    def summary(self) -> Summary:
        if [each.is_sweep for each in self.named] == [True]:
            return summary_of_sweep(self.named[0], self.runs)
        return summary_of(by_short_name(self.runs), self.partial)

    def home_of(self, run: Run) -> Records:
        if len({home.home for home, _ in self.groups}) == 1:
            return self.groups[0][0]
        return next(home for home, runs in self.groups if run in runs)


def select(run_ids: Sequence[str], experiment: str | None, warn: Warn) -> Selection:
    """Selects the named runs or an experiment's or, with neither, the latest run's experiment."""
    if run_ids and experiment:
        raise BadInput("name runs or an experiment, not both.")
    if named := [find_run(text, warn) for text in run_ids]:
        groups = [(home, home.points(run) if run.is_sweep else [run]) for home, run in named]
        lacks = (partial_of(e, len(own)) for (_, e), (_, own) in zip(named, groups, strict=True))
        return Selection(groups, [run for _, run in named], list(filter(None, lacks)))
    records = Records(warn)
    name = experiment or next((run.experiment for run in records.runs(limit=1)), None)
    every = records.runs(name)
    runs = [run for run in reversed(every) if not run.is_summary]
    return Selection([(records, last_attempts(runs)[::-1])], [], partial_among(every))


def require_comparable(run_ids: Sequence[str], by: str | None, baseline: str | None) -> None:
    if not by and (len(run_ids) != 2 or baseline):
        raise BadInput("name two runs or two sweeps, or give --by PARAM.")


def compared(
    selection: Selection, by: str | None, baseline: str | None, mixed: bool, threshold: float
) -> list[Comparison]:
    sides = [_measured(runs) for _, runs in selection.groups]
    placed = {
        e.run_id: e for e in with_failures_placed([*itertools.chain(*sides)], apart_from=by or "")
    }
    sides = [[placed[each.run_id] for each in side] for side in sides]
    if by:
        runs = list({each.run_id: each for side in sides for each in side}.values())
        pairings = pair_by(runs, by, baseline, mixed)
    else:
        old, new = map(short_name, selection.named)
        pairings = [pair_runs(sides[0], sides[1], (old, new), mixed)]
    comparisons = [
        compare(pairing, lambda each: selection.home_of(each).measurement(each), threshold)
        for pairing in pairings
    ]
    if not any(comparison.rows for comparison in comparisons):
        raise BadInput(f"nothing to pair: {_why_unpaired(pairings[0], by)}")
    return comparisons


def _measured(runs: list[Run]) -> list[Run]:
    measured = [each for each in runs if not each.is_summary and each.status != "projected"]
    if not measured:
        cause = "projected runs have no times" if runs else "there are no runs"
        raise BadInput(f"nothing to pair: {cause}.")
    return measured


def _why_unpaired(pairing: Pairing, by: str | None) -> str:
    if pairing.pairs:
        return "the runs have no timed incumbent in common."
    nearest = min(
        (differing_params(old, new) for old in pairing.old_only for new in pairing.new_only),
        key=len,
    )
    listed = ", ".join(f"{key} ({old}, {new})" for key, (old, new) in nearest.items() if key != by)
    return f"the runs that are most alike differ in {listed}."


def followed(
    selection: Selection, since_ms: int, threshold: float, warn: Warn
) -> tuple[list[Series], Callable[[LevelChange], Pair | None]]:
    """Returns the series of times, and a function that compares the runs on each side of a step.

    That function returns None where their samples are gone.
    """
    runs = [run for run in selection.runs if run.started_ms >= since_ms]
    if disturbed := sum(map(is_disturbed, runs)):
        warn(f"{counted(disturbed, 'run')} with the caveat shared_gpu left out.")
    if not (series := series_in(runs, threshold)):
        raise BadInput("there are no timed runs to follow. Try: harness task=rmsnorm")

    def across(step: LevelChange) -> Pair | None:
        pairing = Pairing("", "", [(step.old, step.new)], [], [])
        try:
            return compare(pairing, selection.home_of(step.new).measurement, threshold).pairs[0]
        except BadInput:
            return None

    return series, across
