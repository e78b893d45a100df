"""Finds code that changed while a sweep was under way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.core.implementations import incumbents_asked
from harness.core.run import ROUND, Run


def mixed_code(runs: Sequence[Run]) -> list[str]:
    """Returns the files and built-in tasks of which these runs had several versions."""
    versions = defaultdict(set)
    for run in runs:
        for origin, version in _code_in(run):
            if origin[0] and version:
                versions[origin].add(version)
    return list(dict.fromkeys(str(origin[0]) for origin, each in versions.items() if len(each) > 1))


def _code_in(run: Run) -> Iterator[tuple[tuple[str | None, ...], str | None]]:
    """Yields where each part of the run's code came from, its name first, and its hash."""
    params, tags = run.params, run.tags
    if "task.expr" not in params:
        task = params.get("task.path") or params.get("task"), params.get("task.workloads")
        yield task, tags.get("source.sha256")
    if ROUND not in tags:  # a judge's kernel is meant to change
        yield (params.get("candidate.path"),), params.get("candidate.sha256")
    for name in incumbents_asked(run):
        origin = params.get(f"incumbent.extra.{name}")
        yield (origin,), tags.get(f"{name}.sha256") or tags.get(f"{name}.version")
