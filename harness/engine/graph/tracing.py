"""Follows a few elements of a tensor back through the steps that made it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.layouts import Layout, Probe, ravel, unravel
from harness.engine.graph.steps import Graph, Step, Value, View
from harness.engine.internals import tree_map_only


@dataclass(frozen=True)
class At:
    """Some elements of a view, by their positions in row-major order."""

    view: View
    flat: Tensor

    @functools.cached_property
    def offsets(self) -> Tensor:
        value, offsets = self.view.value, torch.full_like(self.flat, self.view.value.offset)
        for coordinate, stride in zip(unravel(self.flat, value.shape), value.strides, strict=True):
            offsets += coordinate * stride
        return offsets

    def within(self, value: Value) -> list[Tensor] | None:
        """Their coordinates in another view of the buffer. None if it lacks any of them."""
        if (value.buffer, value.dtype) != (self.view.buffer, self.view.dtype):
            return None
        if value.lazily != self.view.value.lazily:
            return None
        rest = self.offsets - value.offset
        coordinates = [torch.zeros_like(rest) for _ in value.shape]
        for dim in by_stride(value):
            if value.shape[dim] > 1 and value.strides[dim]:
                coordinates[dim] = (rest // value.strides[dim]).clamp(0, value.shape[dim] - 1)
                rest = rest - coordinates[dim] * value.strides[dim]
        return None if rest.any() else coordinates

    @functools.cached_property
    def written(self) -> "Written | None":
        """None for an input, and where the last write to the buffer did not cover them."""
        step = self.view.source
        for result in step.writes if step else ():
            if step and (coordinates := self.within(result.value)) is not None:
                return Written(step, result, coordinates, self.flat)
        return None


@dataclass(frozen=True)
class Written:
    """The step that wrote some elements, and their coordinates in its result."""

    step: Step
    result: View
    coordinates: list[Tensor]
    like: Tensor

    def operand(self, view: View) -> At:
        """The elements of an elementwise step's operand that they were made from."""
        return At(view, ravel(self.coordinates, view.shape, self.like))

    @property
    def flat(self) -> Tensor:
        return self.at.flat

    @property
    def at(self) -> At:
        return self.operand(self.result)


def by_stride(value: Value) -> list[int]:
    """Its dimensions, from the outermost in memory."""
    dims = range(len(value.shape))
    is_in_order = [s for s, n in zip(value.strides, value.shape, strict=True) if n > 1]
    if is_in_order == sorted(is_in_order, reverse=True):
        return list(dims)
    return sorted(dims, key=lambda dim: -value.strides[dim])


def copied_operand(step: Step, narrows: bool = False) -> View | None:
    """What the step copies or widens. With `narrows`, also what it rounds to 16 bits or more."""
    if step.name not in ("clone", "_to_copy", "copy"):
        return None
    source: View = step.args[1] if step.name == "copy" else step.args[0]
    old, new = source.dtype, step.writes[0].dtype
    if old == new:
        return source
    if not new.is_floating_point or not (old.is_floating_point or old.itemsize == 1):
        return None
    rounds = narrows and old.is_floating_point and new.itemsize > 1
    return source if new.itemsize > old.itemsize or rounds else None


def scalar_factor(step: Step) -> tuple[View, float] | None:
    """For a step that only multiplies or divides by a number: its operand, and the factor."""
    if step.name not in ("mul", "div") or step.kwargs.get("rounding_mode"):
        return None
    left, right = step.args[:2]
    if isinstance(right, int | float) and isinstance(left, View) and right:
        return left, 1 / right if step.name == "div" else right
    return None


def uncopied(at: At, narrows: bool = True) -> At:
    while (written := at.written) and (source := copied_operand(written.step, narrows)):
        at = written.operand(source)
    return at


def onward(at: At, step: Step | None) -> Written | None:
    """Where an elementwise step that reads them, without broadcasting, puts its results."""
    if step is None or not step.elementwise:
        return None
    for source in step.reads:
        if source.shape == step.writes[0].shape and (found := at.within(source.value)) is not None:
            return Written(step, step.writes[0], found, at.flat)
    return None


def picked(graph: Graph, written: Written) -> At | None:
    """The elements that a gather or a repeat took them from. None if its indices are not known."""
    step, table = written.step, written.step.args[0] if written.step.args else None
    if not isinstance(table, View):
        return None
    if step.name == "repeat":
        last = written.coordinates[len(written.coordinates) - len(table.shape) :]
        wrapped = [each % size for each, size in zip(last, table.shape, strict=True)]
        return At(table, ravel(wrapped, table.shape, written.like))
    if step.name not in ("index", "index_select") or graph.device.type == "meta":
        return None
    try:
        rest = tree_map_only(View, functools.partial(evaluate, graph), step.args[1:])
    except Unknown:
        return None
    coordinates = []
    for dim, size in enumerate(table.shape):
        # The same gather, from a table that holds each element's coordinate.
        own = torch.arange(size, dtype=torch.int32, device=graph.device)
        taken = step.func(
            own.view(-1, *[1] * (len(table.shape) - dim - 1)).expand(table.shape), *rest
        )
        coordinates.append(taken[tuple(written.coordinates)].cpu().long())
    return At(table, ravel(coordinates, table.shape, written.like))


@dataclass(frozen=True)
class Source:
    """The same values as `factor` times these elements of a tensor."""

    view: View
    order: Sequence[int]  # of its dimensions, in which the layout counts positions
    layout: Layout
    factor: float = 1


def in_base(graph: Graph, at: At) -> tuple[View, list[Tensor]] | None:
    """The whole tensor that they are part of, and their coordinates in it."""
    for value in graph.bases[at.view.buffer]:
        if (coordinates := at.within(value)) is not None:
            return at.view.seen_as(value), coordinates
    return None


def source_of(graph: Graph, probe: Probe, at: At, scaled: bool = False) -> Source | None:
    """The earliest tensor of which they are a mere view, before any copy, widening or repeat."""
    for each, factor in reversed(list(copies(graph, at, scaled))):
        if (each.view.is_final or each is at) and (base := in_base(graph, each)):
            view, coordinates = base
            order = by_stride(view.value)
            sizes = [view.shape[dim] for dim in order]
            layout = probe.fit(ravel([coordinates[dim] for dim in order], sizes, each.flat))
            if layout and layout.nested_in(view.elements):
                return Source(view, order, layout, factor)
    layout = probe.fit(at.flat)
    if layout and layout.nested_in(at.view.elements):
        return Source(at.view, range(len(at.view.shape)), layout)
    return None


def copies(
    graph: Graph, start: At, scaled: bool, narrows: bool = False
) -> Iterator[tuple[At, float]]:
    """The same values in ever earlier tensors, each with the factor that has been applied since."""
    at: At | None = start
    factor = 1.0
    while at:
        yield at, factor
        if not (written := at.written):
            return
        step = written.step
        if source := copied_operand(step, narrows):
            at = written.operand(source)
        elif scaled and (found := scalar_factor(step)):
            at, factor = written.operand(found[0]), factor * found[1]
        elif all(index.constant for index in step.operands[1:]):
            at = picked(graph, written)
        else:
            return
