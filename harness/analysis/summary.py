"""What is partial, broken or in doubt among some runs. Every place that sums them up shows this."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from harness.analysis.versions import mixed_code
from harness.core.figures import short_id
from harness.core.run import JUDGE, SEARCH, Run
from harness.core.verdict import CAVEAT_MEANINGS

PARTIAL, FAILED, CAVEAT, MIXED = LABELS = "Partial", "Failed", "Caveat", "Mixed"
_SUMMED_CAVEATS = (
    *("cpu", "shared_gpu", "throttled", "wrong_floor", "avoidable_work", "incumbent_failed"),
    *("upper_bound", "estimated_work"),
)
_MOST_NAMES, _MOST_FAILURES, _MOST_ERROR = 8, 20, 300

Statements = list[tuple[str, str]]  # each a label and a sentence


@dataclass(frozen=True)
class Partial:
    """A sweep that lacks points."""

    points: int
    planned: int
    is_running: bool
    command: str | None  # that measures the rest
    name: str = ""  # where it is one of several

    def __str__(self) -> str:
        state = "Under way, at" if self.is_running else "Stopped after"
        said = f"{state} {self.points} of {self.planned} points, so its figures are partial."
        said = f"{self.name}: {said}" if self.name else said
        return f"{said} Go on with: {self.command}" if self.command else said


@dataclass(frozen=True)
class Summary:
    partial: tuple[Partial, ...]
    errors: dict[str, str]  # of the runs that failed, by name
    caveats: dict[str, tuple[str, ...]]  # each with its runs' names, or with none if all have it
    mixed_code: tuple[str, ...] = ()  # the files that changed while a sweep was under way

    @property
    def notices(self) -> list[str]:
        """What a reader must know before any figure."""
        return list(map(str, self.partial))

    @property
    def doubts(self) -> Statements:
        failed = [f"{name}: {error[:_MOST_ERROR]}" for name, error in self.errors.items()]
        if more := len(failed[_MOST_FAILURES:]):
            failed[_MOST_FAILURES:] = [f"{more} more."]
        return [
            *((FAILED, each) for each in failed),
            *((CAVEAT, _among(names) + CAVEAT_MEANINGS[k]) for k, names in self.caveats.items()),
            *((MIXED, f"The points had different versions of {each}.") for each in self.mixed_code),
        ]

    @property
    def statements(self) -> Statements:
        return [*((PARTIAL, each) for each in self.notices), *self.doubts]


def summary_of(runs: Mapping[str, Run], partial: Iterable[Partial] = ()) -> Summary:
    """Sums up runs, which are given by the names that their reader knows them by."""
    measured = {name for name, e in runs.items() if e.status not in ("failed", "not_applicable")}
    caveats = {}
    for caveat in _SUMMED_CAVEATS:
        if names := tuple(name for name, run in runs.items() if caveat in run.caveats):
            caveats[caveat] = () if set(names) >= measured else names
    errors = {name: e.tags.get("error", "") for name, e in runs.items() if e.status == "failed"}
    return Summary(tuple(partial), errors, caveats)


def summary_of_sweep(parent: Run, runs: Sequence[Run]) -> Summary:
    lack = partial_of(parent, len(runs))
    summary = summary_of(by_short_name(runs), [lack] if lack else [])
    return dataclasses.replace(summary, mixed_code=tuple(mixed_code(runs)))


def by_short_name(runs: Sequence[Run]) -> dict[str, Run]:
    """Names each run by its region or its task, and the start of its id if others share that."""
    names = [run.params.get("region") or run.params.get("task", "run") for run in runs]
    uses = Counter(names)
    return {
        name if uses[name] == 1 else f"{name} {short_id(run)}": run
        for name, run in zip(names, runs, strict=True)
    }


def partial_of(parent: Run, points: int) -> Partial | None:
    """Returns what a parent with this many points lacks, if anything."""
    planned, is_running = int(parent.metrics.get("planned_points", 0)), parent.ended_ms is None
    # A search may end early, and points may have been deleted since.
    if points >= planned or not (is_running or parent.tags.get("error", "").startswith("stopped")):
        return None
    can_resume = not (is_running or {JUDGE, SEARCH, "audit"} & set(parent.tags))
    command = f"harness resume={parent.journal_id}" if can_resume else None
    return Partial(points, planned, is_running, command)


def partial_among(runs: Sequence[Run]) -> list[Partial]:
    """Returns what each parent among an experiment's runs lacks."""
    parents = [run for run in runs if run.is_sweep]
    points = {(run.tags.get("sweep"), run.tags.get("point")) for run in runs if not run.is_summary}
    counts = Counter(sweep for sweep, _ in points)
    return [
        dataclasses.replace(lack, name=parent.name)
        for parent in parents
        if (lack := partial_of(parent, max(counts[parent.run_id], counts[parent.journal_id])))
    ]


def _among(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"In {', '.join(names[:_MOST_NAMES])}{more}: " if names else ""
