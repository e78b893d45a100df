"""A candidate's score over several shapes."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.versions import mixed_code
from harness.core.implementations import incumbents_asked
from harness.core.meaning import Role
from harness.core.run import ROUND, Run
from harness.core.settings import field_of_param


@dataclass(frozen=True)
class Score:
    runs: list[Run]

    @property
    def missing(self) -> int:
        return sum(run.speedup is None for run in self.runs)

    @property
    def geometric_mean(self) -> float | None:
        """The mean speed-up, or None unless every shape has one.

        Leaving a shape out would reward failing on it.
        """
        if self.missing or mixed_code(self.runs):
            return None
        return statistics.geometric_mean(run.speedup or 0 for run in self.runs)

    @property
    def worst(self) -> Run:
        return min(self.runs, key=lambda run: run.speedup or 0)


def scores_of(runs: Sequence[Run]) -> list[Score]:
    """Returns a score for each candidate that met an incumbent at more than one shape.

    The same candidate with other settings has a score of its own.
    """
    groups = defaultdict(list)
    for run in runs:
        if (
            "candidate" in run.params
            and incumbents_asked(run)
            and "candidate.timed" not in run.params
        ):
            settings = frozenset(item for item in run.params.items() if _sets_apart(item[0]))
            groups[settings, run.tags.get(ROUND)].append(run)
    return [Score(group) for group in groups.values() if len(group) > 1]


def settings_tried(runs: Sequence[Run]) -> list[list[Run]]:
    """Returns the groups of runs that differ in `candidate.args`, and in nothing else."""
    groups = defaultdict(list)
    for run in (each for each in runs if "candidate.status" in each.tags):
        others = (item for item in run.params.items() if not item[0].startswith("candidate.args."))
        groups[frozenset(others)].append(run)
    return [each for each in groups.values() if any(r.params != each[0].params for r in each)]


def _sets_apart(param: str) -> bool:
    """Says whether runs that differ in this param have separate scores."""
    # A point that was refused has only what was asked for: no versions, and no timer that ran.
    field = field_of_param(param)
    if field is None or field.meaning.role is Role.INSTRUMENT:
        return False
    section, _, name = field.key.partition(".")
    return section not in ("task", "gate") if name else field.meaning.role is not Role.INCIDENTAL
