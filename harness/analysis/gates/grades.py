"""Sums up gated runs: for each candidate's file, how it did at each step."""

from collections import defaultdict
from collections.abc import Sequence

from harness.analysis.gates.numbers import canonical
from harness.core.request import split_function
from harness.core.run import Run

# The first of these that any shape has stands for the step.
_WORST_FIRST = ("wrong", "failed", "timeout", "unchecked", "slow", "missing", "flagged", "pass")


def grades_of(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """By file, then by step. `runs` are oldest first. At each step, a file's newest text counts.

    A step takes every shape at which any candidate was gated in it.
    """
    shapes: dict[str, set[object]] = defaultdict(set)
    results: dict[str, dict[str, dict[object, str]]] = defaultdict(dict)
    versions: dict[tuple[str, str], str] = {}
    for run in (each for each in runs if "gate" in each.tags):
        params = run.params
        file = split_function(params.get("candidate.path", params["candidate"]))[0]
        step = canonical(params.get("gate.step", "all"))
        if versions.get((file, step)) != params["candidate.sha256"]:
            versions[file, step], results[file][step] = params["candidate.sha256"], {}
        shapes[step].add(run.name)
        results[file][step][run.name] = _result(run)

    def grade(file: str, step: str) -> str:
        found = {results[file].get(step, {}).get(shape, "missing") for shape in shapes[step]}
        return next(each for each in _WORST_FIRST if each in found)

    steps = sorted(shapes, key=lambda step: (len(step) if step.isdigit() else 99, step))
    return {file: {step: grade(file, step) for step in steps} for file in sorted(results)}


def _result(run: Run) -> str:
    if (status := run.tags["candidate.status"]) != "ok":
        return status
    if run.tags["gate"] == "fail":
        return "slow"
    return "flagged" if "candidate_below_floor" in run.caveats else "pass"
