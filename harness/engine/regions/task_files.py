"""Gathers identical parts into regions, and writes each as a task file that needs only torch."""

import dataclasses
import re
from collections import Counter, defaultdict

from harness.core.regions import BACKWARD, Region, RegionFile, region_name
from harness.engine.graph.codegen.function import draws
from harness.engine.graph.obstacles import Cause, Mismatch
from harness.engine.graph.operators import GATHERS
from harness.engine.graph.steps import View
from harness.engine.regions.optimisers import optimiser_text
from harness.engine.regions.parts import Part, whole_part
from harness.engine.regions.places import Place
from harness.engine.regions.task_text import Given, main_dtype, task_text
from harness.engine.regions.values import maker_text
from harness.engine.regions.watching import Watched

_MOST_MODULES = 2000  # characters
_OWN_KERNEL = "it is a kernel of the model's own, whose work is not known"


def named(parts: list[Part]) -> dict[str, list[Part]]:
    """Returns the parts by their region's name: its kind, and a number in the model's order."""
    alike: dict[object, list[Part]] = defaultdict(list)
    for part in sorted(parts, key=lambda each: each.is_split):
        alike[part.key, _cut_of(part)].append(part)
    counts, regions = Counter[str](), {}
    for own in alike.values():
        kind = own[0].span.kind
        counts[kind] += 1
        regions[region_name(kind, counts[kind])] = own
    return regions


def _cut_of(part: Part) -> object:
    return part.contest, part.is_split


def contest_of(part: Part, regions: dict[str, list[Part]]) -> str:
    """Returns the name of the pattern's region, for a part that is in only one of two cuts."""
    named_for = (name for name, (e, *_) in regions.items() if e.key == e.contest == part.contest)
    return next(named_for, "")


def region_file(watched: Watched, name: str, regions: dict[str, list[Part]]) -> RegionFile:
    parts = regions[name]
    first, calls = parts[0], sum(watched.calls_of(each.span.main) for each in parts)
    modules = _modules([watched.places[each.span.main] for each in parts])
    region = Region(
        name,
        calls,
        modules,
        is_random=any(map(draws, first.span.steps)),
        contest=contest_of(first, regions),
        is_split=first.is_split,
        phase=watched.phase_of(first.span.main),
        cut_regions=sum(
            e.contest is not None and _cut_of(e) == _cut_of(first) for e, *_ in regions.values()
        ),
    )
    if first.span.main in watched.own_kernels:
        return RegionFile(dataclasses.replace(region, why_no_task=_OWN_KERNEL), "")
    if first.span.main in watched.updates:
        steps = [step for step in first.span.steps if step in watched.updates]
        updates = list(dict.fromkeys(map(watched.updates.__getitem__, steps)))
        text, shares = optimiser_text(updates, sum(step.vector_flops for step in steps))
        modules += f", in {shares} even shares" if shares > 1 else ""
        region = dataclasses.replace(region, calls=shares * calls, modules=modules)
        return RegionFile(region, text)
    if first.obstacle:
        return RegionFile(region, "", first.obstacle)
    return RegionFile(region, _text(watched, first, f"The region {name}, in {modules}."))


def whole_file(watched: Watched) -> str:
    """Returns all of the steps as one task. Raises Mismatch if they cannot be run again."""
    steps = watched.graph.steps
    if any(each.is_launch for each in watched.own_kernels.values()):
        raise Mismatch(Cause.OWN_KERNEL.value)
    if watched.graph.obstacle or not steps:
        raise Mismatch(watched.graph.obstacle or "it runs none of torch's operators")
    part = whole_part(watched)
    if part.obstacle:
        raise Mismatch(part.obstacle)
    return _text(watched, part, "The operators that the task's reference ran.")


def _text(watched: Watched, part: Part, summary: str) -> str:
    def given(view: View) -> Given:
        maker = maker_text(view.value, watched.sample_of(view), _bound(part, view))
        return Given(view.shape, view.value.strides, view.dtype, maker)

    inputs = list(map(given, part.inputs))
    return task_text(summary, part.source, inputs, part.takes_blank, _dtype(part))


def _modules(places: list[Place]) -> str:
    """Names the modules. Numbers that differ among them become a star, as in layers.*.mlp."""
    groups: dict[tuple[str, bool], list[list[str]]] = defaultdict(list)
    for place in places:
        form = re.sub(r"(?<![^.])\d+(?![^.])", "*", place.module)
        groups[form, place.is_backward].append(place.module.split("."))
    names = []
    for (_, is_backward), own in groups.items():
        name = ".".join(e[0] if len(set(e)) == 1 else "*" for e in zip(*own, strict=True))
        names.append(f"{name or '(model)'}{BACKWARD if is_backward else ''}")
    return ", ".join(names)[:_MOST_MODULES]


def _dtype(part: Part) -> str:
    """Returns the floats that it mostly reads or, if it reads none, makes."""
    for values in ([view.value for view in part.inputs], part.outputs):
        if name := main_dtype([(each.dtype, each.distinct) for each in values]):
            return name
    return "fp32"


def _bound(part: Part, indices: View) -> int:
    """Returns the rows of the table that they pick from."""
    for step in (e for e in part.span.steps if e.name in GATHERS or "grouped_mm" in e.name):
        if any(view.buffer is indices.buffer for view in step.operands[1:]):
            dim = step.args[1] if isinstance(step.args[1], int) else 0
            return int(step.args[0].shape[dim])
    return 1
