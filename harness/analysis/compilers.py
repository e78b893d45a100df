"""Sets each run beside the same task under the experiment's oldest compiler."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.compare.pairing import version_order
from harness.analysis.failures import with_failures_placed
from harness.analysis.history import has_lost, of_one_problem, timed_in
from harness.core.meaning import Role
from harness.core.run import Run
from harness.core.settings import meaning_of_param


@dataclass(frozen=True)
class Slowdown:
    run: Run
    baseline: Run
    implementation: str  # the one that changed most, in either direction
    percent: float | None  # below zero if it got faster. None if nothing has both times
    broken: tuple[str, ...] = ()  # the implementations that have lost their times


def slowdowns_in(runs: Sequence[Run]) -> Iterator[Slowdown]:
    """Yields each run's change from the lowest version or, among equals, from the first to run."""
    usable = (e for e in with_failures_placed(runs) if e.timed or e.status == "failed")
    for alike in of_one_problem(sorted(usable, key=lambda run: run.started_ms)):
        if not (timed := [run for run in alike if run.timed]):
            continue
        first = _compiler(min(timed, key=_versions))
        baselines: dict[object, dict[str, Run]] = defaultdict(dict)
        for run in (each for each in timed if _compiler(each) == first):
            baselines[_rest(run)] |= dict.fromkeys(timed_in(run), run)
        for run in (each for each in alike if _compiler(each) != first):
            olds = baselines[_rest(run)]
            broken = tuple(name for name, old in olds.items() if has_lost(name, old, run))
            both = [name for name in timed_in(run) if name in olds]
            if changes := {name: _percent(olds[name], run, f"{name}.time_us") for name in both}:
                name = max(
                    changes, key=lambda each: abs(math.log1p(max(-99.9, changes[each]) / 100))
                )
                yield Slowdown(run, olds[name], name, changes[name], broken)
            elif broken:
                yield Slowdown(run, olds[broken[0]], broken[0], None, broken)


def _versions(run: Run) -> list[tuple[int, ...]]:
    return [version_order(run.params.get(name, "")) for name in ("torch", "triton")]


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
