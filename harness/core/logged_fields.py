"""Declares the fields of a record that is read from a Run, each with its logged name.

    best: str = tag("best")

A tag or a param that the run lacks is read as empty, and such a metric as None.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

from harness.core.run import Run

T = TypeVar("T")
_READER = "reader"


def read_record(kind: type[T], run: Run) -> T:
    """Builds a record of that kind from the run. A field that Run has too is copied."""
    if isinstance(run, kind):
        return run
    return kind(
        **{
            each.name: each.metadata[_READER](run) if each.metadata else getattr(run, each.name)
            for each in dataclasses.fields(kind)  # type: ignore[arg-type]
        }
    )


def derived(reader: Callable[[Run], T]) -> T:
    """Declares a field whose value `reader` works out from the run."""
    return cast(T, dataclasses.field(metadata={_READER: reader}))


def nested(kind: type[T]) -> T:
    return derived(lambda run: read_record(kind, run))


def param(name: str) -> str:
    return derived(lambda run: run.params.get(name, ""))


def metric(name: str) -> float | None:
    return derived(lambda run: run.metrics.get(name))


def tag(name: str) -> str:
    return derived(lambda run: run.tags.get(name, ""))


def tag_lines(name: str) -> tuple[str, ...]:
    """Declares a field for a tag that has a sentence on each line."""
    return derived(lambda run: tuple(run.tags.get(name, "").splitlines()))


def tag_names(name: str) -> tuple[str, ...]:
    """Declares a field for a tag that has names between commas."""
    return derived(lambda run: tuple(filter(None, run.tags.get(name, "").split(","))))


def params_under(run: Run, prefix: str) -> dict[str, str]:
    """Returns the params whose names begin with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): v for k, v in run.params.items() if k.startswith(prefix)}
