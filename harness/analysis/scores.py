"""A candidate's score over several shapes."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.run import Run

# Runs that differ only in these are one candidate at several shapes or on several tasks.
_PROBLEM = ("task", "dtype", "shape.", "gate.", "label", "candidate.sha256")
_CHOICES = ("candidate", "hardware", "env", "incumbent")


@dataclass(frozen=True)
class Score:
    runs: list[Run]

    @property
    def missing(self) -> int:
        return sum(run.speedup is None for run in self.runs)

    @property
    def geometric_mean(self) -> float | None:
        """None unless every shape has a speed-up. Leaving one out would reward failing on it."""
        if self.missing:
            return None
        return statistics.geometric_mean(run.speedup or 0 for run in self.runs)

    @property
    def worst(self) -> Run:
        return min(self.runs, key=lambda run: run.speedup or 0)


def scores_of(runs: Sequence[Run]) -> list[Score]:
    """One for each candidate, with its settings, that met an incumbent at more than one shape."""
    groups = defaultdict(list)
    for run in runs:
        if "candidate" in run.params and run.params.get("incumbent") != "none":
            # A point that was refused never saw a device, so it has no versions.
            settings = {k: v for k, v in run.params.items() if "." in k or k in _CHOICES}
            groups[frozenset(i for i in settings.items() if not i[0].startswith(_PROBLEM))].append(
                run
            )
    return [Score(group) for group in groups.values() if len(group) > 1]
