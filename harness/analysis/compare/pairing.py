"""Decides which run is compared with which."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.meaning import Role
from harness.core.run import Run
from harness.core.settings import FOREIGN, meaning_of_param
from harness.system.errors import BadInput, unknown

UNSET = "(default)"


@dataclass(frozen=True)
class Pairing:
    old_name: str
    new_name: str
    pairs: list[tuple[Run, Run]]
    old_only: list[Run]
    new_only: list[Run]


def differing_params(old: Run, new: Run) -> dict[str, tuple[str, str]]:
    keys = [key for key in old.params | new.params if key not in FOREIGN]
    values = {key: (old.params.get(key, UNSET), new.params.get(key, UNSET)) for key in sorted(keys)}
    return {key: both for key, both in values.items() if both[0] != both[1]}


def other_instruments(old: Run, new: Run) -> dict[str, tuple[str, str]]:
    """Returns the params that differ and make the times mean something else, such as the timer.

    A run that failed used no instrument, so it differs from none.
    """
    if not (old.timed and new.timed):
        return {}
    return {
        key: both
        for key, both in differing_params(old, new).items()
        if _role(key) is Role.INSTRUMENT
    }


def other_problem(old: Run, new: Run) -> bool:
    return any(_role(key) is Role.PROBLEM for key in differing_params(old, new))


def pair_runs(
    old: Sequence[Run], new: Sequence[Run], names: tuple[str, str], mixed: bool, by: str = ""
) -> Pairing:
    """Pairs each run at most once, with the run most like it. Among equals the newest wins."""
    alike: dict[object, list[Run]] = defaultdict(list)
    for run in old:
        alike[_problem(run, by)].append(run)
    options = [(each, run) for run in new for each in alike[_problem(run, by)]]
    allowed = [pair for pair in options if mixed or not set(other_instruments(*pair)) - {by}]
    if options and not allowed:
        key, (then, now) = next(iter(other_instruments(*options[0]).items()))
        raise BadInput(
            f"the runs differ in their {key}: {then} and {now}. Add --mixed to compare anyway."
        )
    allowed.sort(key=lambda p: (len(differing_params(*p)), -p[1].started_ms, -p[0].started_ms))
    pairs, old_left, new_left = [], {r.run_id: r for r in old}, {r.run_id: r for r in new}
    for one, other in allowed:
        if one.run_id in old_left and other.run_id in new_left:
            pairs.append((old_left.pop(one.run_id), new_left.pop(other.run_id)))
    pairs.sort(key=lambda pair: pair[1].started_ms)
    return Pairing(*names, pairs, list(old_left.values()), list(new_left.values()))


def pair_by(runs: Sequence[Run], by: str, baseline: str | None, mixed: bool) -> list[Pairing]:
    """Pairs the runs at each value of a param with those at the baseline.

    By default that is the lowest of several versions, and otherwise the value that ran first. A
    value whose runs have no partner at any other is passed over.
    """
    known = {key for run in runs for key in run.params}
    if by not in known:
        raise unknown("param", by, known)
    groups: dict[str, dict[object, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run.started_ms):
        # A later run with the same params replaces an earlier one.
        groups[run.params.get(by, UNSET)][frozenset(run.params.items())] = run
    if len(groups) < 2:
        raise BadInput(f"nothing to pair: every run has {by}={next(iter(groups))}.")
    problems = {value: {_problem(e, by) for e in own.values()} for value, own in groups.items()}
    uses = Counter(each for own in problems.values() for each in own)
    values = [v for v, own in problems.items() if any(uses[e] > 1 for e in own)] or list(groups)
    lowest = min(values, key=version_order) if _role(by) is Role.COMPILER else values[0]
    first = lowest if baseline is None else _value_named(baseline, by, list(groups))
    old = list(groups.pop(first).values())
    pairings = [
        pair_runs(old, list(new.values()), (f"{by}={first}", f"{by}={value}"), mixed, by)
        for value, new in groups.items()
    ]
    return sorted(pairings, key=lambda each: not each.pairs)


def version_order(text: str) -> tuple[int, ...]:
    """Returns a key that sorts versions by their releases. All other texts are equal, and first."""
    release = re.match(r"\d+(\.\d+)*", text)
    return tuple(map(int, release[0].split("."))) if release else ()


def _value_named(text: str, by: str, values: list[str]) -> str:
    if text in values:
        return text
    starting = [value for value in values if value.startswith((f"{text}.", f"{text}+"))]
    if len(starting) != 1:
        raise BadInput(f"--baseline must be one of the values of {by}: {', '.join(values)}.")
    return starting[0]


def _problem(run: Run, by: str) -> object:
    """Returns what two runs must share to be paired.

    `--by` picks its own pairs, so it lets nothing else vary.
    """

    varied = _role(by)

    def matters(key: str) -> bool:
        role = _role(key)
        if key == by or key.startswith(f"{by}."):
            return False
        if role is Role.PROBLEM:
            return True
        # A label is how people name a change of any kind.
        if by in ("", "label") or role in (Role.INCIDENTAL, Role.INSTRUMENT):
            return False
        if role is Role.COMPILER and by in ("env", "device"):  # each brings its own versions
            return False
        return role is Role.SETTING or role is not varied

    return frozenset((key, value) for key, value in run.params.items() if matters(key))


def _role(param: str) -> Role:
    return meaning_of_param(param).role
