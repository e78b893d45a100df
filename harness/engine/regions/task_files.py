"""Gathers identical parts into regions, and writes each as a task file that needs only torch."""

import re
from collections import Counter, defaultdict

import torch

from harness.core.regions import Region, RegionFile
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import GATHERS
from harness.engine.graph.steps import View
from harness.engine.regions.cutting import Span
from harness.engine.regions.parts import Part, draws, parts_of
from harness.engine.regions.values import maker_text, makers_for
from harness.engine.regions.watching import Place, Watched
from harness.engine.tensors import dtype_name

_FILE = """\
{summary!r}

import torch
import torch.nn.functional as F

aten = torch.ops.aten
SHAPE = {shape!r}
DTYPE = {dtype!r}
DTYPES = [DTYPE]


{reference}
{makers}
def make_inputs(*, dtype, device, **shape):
    assert shape == SHAPE, "this file holds for the sizes that it was recorded with"
    with torch.device(device):
        return [
{inputs}        ]
"""
_NAMED_INPUTS = 3  # those in a run's name
_MOST_MODULES = 2000  # characters


def named(parts: list[Part]) -> dict[str, list[Part]]:
    """By the region's name: its kind, and a number in the order of the model."""
    alike: dict[object, list[Part]] = defaultdict(list)
    for part in parts:
        alike[part.key].append(part)
    counts, found = Counter[str](), {}
    for own in alike.values():
        kind = own[0].span.kind
        counts[kind] += 1
        found[f"{kind}_{counts[kind]}"] = own
    return found


def region_file(watched: Watched, name: str, parts: list[Part]) -> RegionFile:
    first = parts[0]
    modules = _modules([watched.places[each.span.main] for each in parts])
    region = Region(name, len(parts), modules, is_random=any(map(draws, first.span.steps)))
    if first.obstacle:
        return RegionFile(region, "", first.obstacle)
    return RegionFile(region, _text(watched, first, f"The region {name}, in {modules}."))


def whole_file(watched: Watched) -> str:
    """All of the steps as one task. Raises Mismatch if they cannot be run again."""
    steps = watched.graph.steps
    if watched.graph.obstacle or not steps:
        raise Mismatch(watched.graph.obstacle or "it runs none of torch's operators")
    [part] = parts_of(watched, [Span("task", steps, steps[0])])
    if part.obstacle:
        raise Mismatch(part.obstacle)
    return _text(watched, part, "The operators that the task's reference ran.")


def _text(watched: Watched, part: Part, summary: str) -> str:
    inputs = [maker_text(e.value, watched.sample_of(e), _bound(part, e)) for e in part.inputs]
    if part.takes_blank:
        inputs.append("torch.empty(0)")
    return _FILE.format(
        summary=summary,
        shape={f"x{at}": list(e.shape) for at, e in enumerate(part.inputs[:_NAMED_INPUTS])},
        dtype=_dtype(part),
        reference=part.source,
        makers=makers_for(inputs),
        inputs="".join(f"            {each},\n" for each in inputs),
    )


def _modules(places: list[Place]) -> str:
    """Numbers that differ among them become a star, as in layers.*.mlp."""
    groups: dict[tuple[str, bool], list[list[str]]] = defaultdict(list)
    for place in places:
        form = re.sub(r"(?<![^.])\d+(?![^.])", "*", place.module)
        groups[form, place.is_backward].append(place.module.split("."))
    names = []
    for (_, is_backward), own in groups.items():
        name = ".".join(e[0] if len(set(e)) == 1 else "*" for e in zip(*own, strict=True))
        names.append(f"{name or '(model)'}{' (backward)' if is_backward else ''}")
    return ", ".join(names)[:_MOST_MODULES]


def _dtype(part: Part) -> str:
    """The floats that it mostly reads or, if it reads none, makes."""
    for values in ([view.value for view in part.inputs], part.outputs):
        if typed := [e for e in values if dtype_name(e.dtype) and e.dtype != torch.int8]:
            return str(dtype_name(max(typed, key=lambda each: each.distinct).dtype))
    return "fp32"


def _bound(part: Part, indices: View) -> int:
    """The rows of the table that they pick from."""
    for step in (e for e in part.span.steps if e.name in GATHERS or "grouped_mm" in e.name):
        if any(view.buffer is indices.buffer for view in step.operands[1:]):
            dim = step.args[1] if isinstance(step.args[1], int) else 0
            return int(step.args[0].shape[dim])
    return 1
