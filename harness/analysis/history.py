"""Follows each task, shape and implementation through an experiment's runs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.failures import with_failures_placed
from harness.analysis.steps import cuts_in, is_back_at, level_of, may_be_luck
from harness.core.implementations import incumbents_asked
from harness.core.meaning import Role
from harness.core.results import BAD_STATUSES, CANDIDATE
from harness.core.run import Run
from harness.core.settings import field_of_param, meaning_of_param
from harness.core.statistics import process_noise

# A setting that has gone back to an earlier value this often has several series, side by side.
_RETURNS = 3


@dataclass(frozen=True)
class LevelChange:
    """A step in a series: the place where its time moves to another level."""

    old: Run  # the last before it
    new: Run
    old_us: float  # the level on each side
    new_us: float
    stands: bool  # it is a slowdown that has not been made up for

    @property
    def ratio(self) -> float:
        return self.new_us / self.old_us

    @property
    def change(self) -> str:
        return "slower" if self.ratio > 1 else "faster"


@dataclass(frozen=True)
class Series:
    name: str
    implementation: str
    runs: list[Run]  # oldest first, each with a time
    steps: list[LevelChange]
    broken_in: Run | None  # the newest run, if the implementation has lost its time there

    @property
    def times_us(self) -> list[float]:
        return [run.metrics[f"{self.implementation}.time_us"] for run in self.runs]

    @property
    def has_regressed(self) -> bool:
        return bool(self.broken_in) or any(step.stands for step in self.steps)


def is_disturbed(run: Run) -> bool:
    return "shared_gpu" in run.caveats


def series_in(runs: Sequence[Run], threshold: float) -> list[Series]:
    """Returns a series of times for each problem and implementation.

    The times of disturbed runs are left out.
    """
    usable = [run for run in with_failures_placed(runs) if "device" in run.params]
    usable = sorted(
        (e for e in usable if e.floor_us or e.status == "failed"), key=lambda run: run.started_ms
    )
    return [
        _series(name, implementation, own, threshold)
        for alike in of_one_problem(usable)
        for name, own in _side_by_side(alike).items()
        for implementation in sorted(
            {each for run in own if not is_disturbed(run) for each in timed_in(run)}
        )
    ]


def timed_in(run: Run) -> list[str]:
    """Returns the names of the incumbents and the candidate that have a time, without backends."""
    return [key.partition(".")[0] for key in run.metrics if key.partition(".")[2] == "time_us"]


def of_one_problem(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups runs by what they compute, and by their timer."""
    groups: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        keys = [k for k in run.params if meaning_of_param(k).role is Role.PROBLEM or k == "timer"]
        groups[frozenset((key, run.params[key]) for key in keys)].append(run)
    return list(groups.values())


def _side_by_side(runs: list[Run]) -> dict[str, list[Run]]:
    """Splits one problem's runs into series, by name.

    A setting that merely changed over time is a cause of steps, and splits nothing.
    """
    keys = sorted({key for run in runs for key in run.params if _may_split(key)})
    splitting = [key for key in keys if _is_swept(runs, key) or _alternates(runs, key)]
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        settings = [f"{key}={run.params[key]}" for key in splitting if key in run.params]
        groups[" ".join([runs[0].name, *settings])].append(run)
    return groups


def _may_split(key: str) -> bool:
    field = field_of_param(key)
    moves_a_time = bool(field and field.meaning.role is not Role.INCIDENTAL)
    return moves_a_time or key in ("device", "env", "label", "task.path")


def _is_swept(runs: list[Run], key: str) -> bool:
    points = {(run.tags["sweep"], run.params.get(key)) for run in runs if "sweep" in run.tags}
    return len(points) > len(dict(points))


def _alternates(runs: list[Run], key: str) -> bool:
    spells = [value for value, _ in itertools.groupby(run.params.get(key) for run in runs)]
    return len(spells) - len(set(spells)) >= _RETURNS


def _series(name: str, implementation: str, runs: list[Run], threshold: float) -> Series:
    key = f"{implementation}.time_us"
    timed = [run for run in runs if key in run.metrics and not is_disturbed(run)]
    times, last = [run.metrics[key] for run in timed], timed[-1]
    kind = "cpu" if "cpu" in last.caveats else "cuda"
    noise = process_noise(kind, last.params["timer"], level_of(times))
    cuts = cuts_in(times, noise, threshold)
    spans = [times[start:end] for start, end in itertools.pairwise([0, *cuts, len(times)])]
    steps = []
    for index, cut in enumerate(cuts):
        before, after, *later = spans[index:]
        old, old_us, new_us = timed[cut - 1], level_of(before), level_of(after)
        if later and may_be_luck(before, spans[-2], spans[-1]):
            later.pop()
        is_made_up_for = any(is_back_at(before, each, noise, threshold) for each in later)
        # A slower card is no regression, and nothing before it can be made up for.
        is_same_card = old.params["device"] == last.params["device"]
        stands = new_us > old_us and is_same_card and not is_made_up_for
        steps.append(LevelChange(old, timed[cut], old_us, new_us, stands))
    is_broken = has_lost(implementation, last, runs[-1])
    return Series(name, implementation, timed, steps, runs[-1] if is_broken else None)


def has_lost(implementation: str, old: Run, new: Run) -> bool:
    """Says whether an implementation that has a time in `old` has lost it in `new`."""
    if f"{implementation}.time_us" in new.metrics:
        return False
    if new.tags.get(f"{implementation}.status") in BAD_STATUSES:
        return True
    if implementation == CANDIDATE:
        return new.status == "failed" and CANDIDATE in new.params
    # With `quick`, what is tried depends on the times.
    asked = incumbents_asked(new)
    return asked == incumbents_asked(old) and ("quick" not in asked or new.status == "failed")
