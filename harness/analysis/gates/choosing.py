"""Chooses the reference time for a run. One that does not fit in every respect is an error."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.analysis.gates.numbers import canonical
from harness.core.datasheets import names_device
from harness.core.logged import as_text, task_title
from harness.core.run import Run
from harness.core.spec import GateTime, Spec
from harness.system.errors import BadInput

_MOST_LISTED = 6


def time_of_run(run: Run) -> GateTime | None:
    """Returns the time of the run's candidate if it had one, and else its best incumbent's."""
    us = run.metrics.get("candidate.time_us") if "candidate" in run.params else run.time_us
    if not us:
        return None
    shape = {key[6:]: size for key, size in run.params.items() if key.startswith("shape.")}
    labels = {key: run.params.get(key) for key in ("device", "dtype", "timer")}
    return GateTime(us, f"run {run.run_id}", _spelled(shape), task=task_title(run), **labels)


def at_step(times: Sequence[GateTime], step: str | None, source: str) -> list[GateTime]:
    steps = list(dict.fromkeys(each.step for each in times if each.step))
    if step is None and len(steps) > 1:
        raise BadInput(f"{source} has the steps {', '.join(steps)}. Choose one with gate.step.")
    if step is None or not steps:
        return list(times)
    if not (rows := [e for e in times if (e.step or "").lower() == canonical(step).lower()]):
        raise BadInput(f"{source} has no step {step}. It has: {', '.join(steps)}.")
    return rows


def fits(time: GateTime, shape: Mapping[str, Any]) -> bool:
    """Says whether a reference time is for this shape.

    A dimension that either side leaves out does not count against it.
    """
    return all(time.shape.get(dim, size) == size for dim, size in _spelled(shape).items())


def chosen(times: Sequence[GateTime], spec: Spec, device: str, timer: str, source: str) -> GateTime:
    task, shape = spec.request.task.title, _spelled(spec.shape)
    left = at_step(times, spec.request.gate.step, source)
    for key, ours, fix in (
        ("device", device, "Make a table for this device with `harness table`."),
        ("task", task, ""),
        ("dtype", spec.dtype, "Set task.dtype."),
        ("timer", timer, "Set timer."),
    ):
        theirs = _listed(getattr(each, key) for each in left)
        left = [each for each in left if _same(key, getattr(each, key), ours)]
        if not left:
            raise BadInput(f"{source} is for the {key} {theirs}, not {ours}. {fix}".strip())
    _require_sizes(left, shape)
    offered = _listed(_shown({d: e.shape[d] for d in shape if d in e.shape}) for e in left)
    left = [each for each in left if fits(each, shape)]
    if not left:
        raise BadInput(f"{source} has no time for {_shown(shape)}. It has: {offered}.")
    if unnamed := [dim for dim in spec.request.task.shape if dim.lower() not in left[0].shape]:
        raise BadInput(f"{left[0].origin} does not say which {unnamed[0]} its time is for.")
    if other := next((each for each in left if each.time_us != left[0].time_us), None):
        raise BadInput(f"{left[0].origin} and {other.origin} give one shape two times. Keep one.")
    return left[0]


def _require_sizes(times: Sequence[GateTime], shape: Mapping[str, str]) -> None:
    """Raises BadInput for a row whose sizes are incomplete or misnamed.

    A row that does not give a dimension is for the task's default, unless it seems to try.
    """
    named = [dim for dim in shape if any(dim in each.shape for each in times)]
    for each in times:
        if blank := [dim for dim in named if dim not in each.shape]:
            raise BadInput(
                f"{each.origin} has no {blank[0]}. If the cell was merged, fill in each row."
            )
        foreign = [key for key, text in each.shape.items() if key not in shape and _is_size(text)]
        if foreign and len(named) < len(shape):
            lacking = ", ".join(dim for dim in shape if dim not in named)
            raise BadInput(
                f"{each.origin} gives {', '.join(foreign)}, which the task does not have, and not "
                f"its {lacking}. Name the columns as the task names its dimensions."
            )


def _is_size(text: str) -> bool:
    """Says whether the text looks like a size, such as 4096, 4k or 64x64."""
    return bool(re.fullmatch(r"[\[(]?\d+[kKmM]?(\s*[x\u00d7*,]\s*\d+[kKmM]?)*[\])]?", text))


def _same(key: str, theirs: str | None, ours: str) -> bool:
    if theirs is None:
        return True
    return names_device(theirs, ours) if key == "device" else theirs.lower() == ours.lower()


def _spelled(shape: Mapping[str, Any]) -> dict[str, str]:
    return {dim.lower(): as_text(size).removesuffix(".0") for dim, size in shape.items()}


def _shown(shape: Mapping[str, str]) -> str:
    return " ".join(f"{dim}={size}" for dim, size in shape.items())


def _listed(texts: Iterable[str | None]) -> str:
    distinct = list(dict.fromkeys(filter(None, texts)))
    if len(distinct) > _MOST_LISTED:
        distinct[_MOST_LISTED:] = ["…"]
    return "; ".join(distinct)
