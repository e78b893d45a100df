"""Finds the fastest right candidate that the store has for a task, shape and card."""

import contextlib
import shlex
from collections.abc import Sequence

from harness.core.figures import digits
from harness.core.logged_run import LoggedRun
from harness.core.request import split_function, split_module
from harness.core.run import Run
from harness.tracking.records import Records, StoreError

# Runs that differ in any of these did not answer the same question.
_THE_PROBLEM = ("task.", "shape.", "check.rtol", "check.atol", "dtype", "device", "timer")
_ONLY_WHERE = ("task.path", "task.workloads", "task.shapes", "task.library", "task.floor_us")
_NEED_A_WRAPPER = ("candidate.args.", "candidate.factory", "candidate.out_param")


def right_candidates(records: Records, run: Run) -> list[Run]:
    """Returns the stored runs whose candidates are right and timed, on this run's problem."""
    judged, problem = records.judged(run.tags["source.sha256"]), _problem_of(run)
    same = (each for each in judged if _problem_of(each) == problem)
    return [each for each in same if "candidate_below_floor" not in each.caveats]


def _fastest(runs: Sequence[Run]) -> Run | None:
    return min(runs, key=lambda run: run.metrics["candidate.time_us"], default=None)


def best_kernel_fact(records: Records, run: Run) -> str | None:
    """Names the best candidate so far, unless it is this run's, and says how to use it."""
    best = None
    with contextlib.suppress(StoreError):
        if run.timed and "source.sha256" in run.tags and not records.is_down:
            best = _fastest(right_candidates(records, run))
    if best is None or best.journal_id == run.journal_id:
        return None
    candidate = LoggedRun.of(best).candidate
    fragile = ", and is fragile" if candidate.fragile else ""
    said = f"{candidate.name} took {digits(candidate.time_us)} µs in run {best.run_id}{fragile}."
    return f"{said} {_how_to_use(records, best)}"


def _how_to_use(records: Records, best: Run) -> str:
    path, spec = best.params.get("candidate.path", ""), records.spec(best)
    if not (spec and spec.candidate and records.journal.has(best.journal_id)):
        return "To make it an incumbent, give incumbent.extra.NAME its artifact under candidate/."
    if any(key.startswith(_NEED_A_WRAPPER) for key in best.params) or spec.candidate.binary:
        return "`harness show` gives its files and settings. Wrap it to make it an incumbent."
    if spec.candidate.entry:
        name = (split_module(path) or split_function(path))[1]
        file = records.journal.artifacts(best.journal_id) / "candidate" / spec.candidate.entry
        path = f"{file}:{name}" if name else str(file)
    return f"To make it an incumbent: {shlex.quote(f'incumbent.extra.best_so_far={path}')}"


def _problem_of(run: Run) -> dict[str, str]:
    return {
        key: text
        for key, text in run.params.items()
        if key.startswith(_THE_PROBLEM) and not key.startswith((*_ONLY_WHERE, "timer."))
    }
