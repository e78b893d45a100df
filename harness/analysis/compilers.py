"""Sets each run beside the same task under the experiment's first compiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.history import of_one_problem, timed_in
from harness.core.meaning import Role
from harness.core.run import Run
from harness.core.settings import meaning_of_param


@dataclass(frozen=True)
class Slowdown:
    run: Run
    baseline: Run
    implementation: str  # the one that lost most
    percent: float  # below zero if all got faster


def slowdowns_in(runs: Sequence[Run]) -> Iterator[Slowdown]:
    timed = sorted((run for run in runs if run.timed), key=lambda run: run.started_ms)
    for alike in of_one_problem(timed):
        first = _compiler(alike[0])
        baselines = {
            (_rest(run), name): run
            for run in alike
            if _compiler(run) == first
            for name in timed_in(run)
        }
        for run in (each for each in alike if _compiler(each) != first):
            slowdowns = [
                Slowdown(run, old, name, _percent(old, run, f"{name}.time_us"))
                for name in timed_in(run)
                if (old := baselines.get((_rest(run), name)))
            ]
            yield from sorted(slowdowns, key=lambda each: each.percent)[-1:]


def _percent(old: Run, new: Run, key: str) -> float:
    return round(100 * (new.metrics[key] / old.metrics[key] - 1), 1)


def _is_of_the_compiler(key: str) -> bool:
    return key.partition(".")[0] == "env" or meaning_of_param(key).role is Role.COMPILER


def _compiler(run: Run) -> object:
    return {key: value for key, value in run.params.items() if _is_of_the_compiler(key)}


def _rest(run: Run) -> object:
    """Returns all the params that move a time, apart from the compiler's."""
    keys = [key for key in run.params if meaning_of_param(key).role is not Role.INCIDENTAL]
    return frozenset((key, run.params[key]) for key in keys if not _is_of_the_compiler(key))
