"""Sums up gated runs: for each candidate's file, how it did at each step."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from harness.analysis.gates.numbers import canonical
from harness.core.meaning import Role
from harness.core.request import split_function
from harness.core.run import Run
from harness.core.settings import meaning_of_param

# The first of these that any shape has stands for the step.
_WORST_FIRST = ("wrong", "failed", "timeout", "unchecked", "slow", "missing", "flagged", "pass")


def grades_of(runs: Sequence[Run], is_refused: Callable[[str], bool]) -> dict[str, dict[str, str]]:
    """Returns the grades by file, and then by step.

    `runs` are oldest first. At each step, a file's newest text counts. A step takes every shape at
    which any candidate was gated in it. `is_refused` tells whether a file as it is now would be
    refused, which leaves no run where it is the only one.
    """
    shapes: dict[str, set[object]] = defaultdict(set)
    results: dict[str, dict[str, dict[object, str]]] = defaultdict(dict)
    versions: dict[tuple[str, str], str | None] = {}
    for run in filter(_is_gated, runs):
        params = run.params
        file = split_function(params.get("candidate.path") or params["candidate"])[0]
        step, version = canonical(params.get("gate.step", "all")), params.get("candidate.sha256")
        if versions.get((file, step), "") != version:
            versions[file, step], results[file][step] = version, {}
        shape = frozenset(item for item in params.items() if _is_of_the_problem(item[0]))
        # A run that never got to its candidate does not know its whole shape.
        shapes[step] |= {shape} if "gate" in run.tags else set()
        results[file][step][shape] = _result(run)
    refused = set(filter(is_refused, results))

    def grade(file: str, step: str) -> str:
        own = results[file].get(step, {})
        outcomes = {*own.values(), *(own.get(shape, "missing") for shape in shapes[step])}
        outcomes |= {"failed"} if file in refused else set()
        return next((each for each in _WORST_FIRST if each in outcomes), "missing")

    steps = sorted(shapes, key=lambda step: (len(step) if step.isdigit() else 99, step))
    return {file: {step: grade(file, step) for step in steps} for file in sorted(results)}


def _is_of_the_problem(param: str) -> bool:
    return meaning_of_param(param).role is Role.PROBLEM


def _is_gated(run: Run) -> bool:
    has_gate = "gate" in run.tags or any(key.partition(".")[0] == "gate" for key in run.params)
    is_judged = "gate" in run.tags or run.status == "failed"
    return has_gate and is_judged and bool({"candidate", "candidate.path"} & set(run.params))


def _result(run: Run) -> str:
    if (status := run.tags.get("candidate.status", "failed")) != "ok":
        return status
    if run.tags["gate"] == "fail":
        return "slow"
    return "flagged" if "candidate_below_floor" in run.caveats else "pass"
