"""Says whether a sweep is whole, in the same words wherever it is shown."""

from dataclasses import dataclass

from harness.core.run import JUDGE, SEARCH, Run


@dataclass(frozen=True)
class Partial:
    """A sweep that lacks points."""

    points: int
    planned: int
    is_running: bool
    command: str | None  # that measures the rest

    def __str__(self) -> str:
        state = "Under way, at" if self.is_running else "Stopped after"
        said = f"{state} {self.points} of {self.planned} points, so all figures are partial."
        return f"{said} Go on with: {self.command}" if self.command else said


def partial_of(parent: Run, points: int) -> Partial | None:
    """Returns what a parent with this many points lacks, if anything."""
    planned, is_running = int(parent.metrics.get("planned_points", 0)), parent.ended_ms is None
    # A search may end early, and points may have been deleted since.
    if points >= planned or not (is_running or parent.tags.get("error", "").startswith("stopped")):
        return None
    can_resume = not (is_running or {JUDGE, SEARCH, "audit"} & set(parent.tags))
    command = f"harness resume={parent.journal_id}" if can_resume else None
    return Partial(points, planned, is_running, command)
