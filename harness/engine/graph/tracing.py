"""Follows a few elements of a tensor back through the steps that made it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.layouts import Layout, Probe, ravel, unravel
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Graph, Step, Value, View
from harness.engine.internals import tree_map_only

# The position of `training` among the arguments of each batch norm.
_TRAINING_AT = {"native_batch_norm": 5, "cudnn_batch_norm": 5, "miopen_batch_norm": 5}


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
        """Returns their coordinates in another view of the buffer. None if it lacks any of them."""
        if (value.buffer, value.dtype) != (self.view.buffer, self.view.dtype):
            return None
        if value.lazily != self.view.value.lazily:
            return None
        coordinates, is_outside = self.nearest_in(value)
        return None if is_outside.any() else coordinates

    def nearest_in(self, value: Value) -> tuple[list[Tensor], Tensor]:
        """Returns coordinates in another view of the buffer, and which elements it lacks."""
        rest = self.offsets - value.offset
        coordinates = [torch.zeros_like(rest) for _ in value.shape]
        for dim in by_stride(value):
            if value.shape[dim] > 1 and value.strides[dim]:
                coordinates[dim] = (rest // value.strides[dim]).clamp(0, value.shape[dim] - 1)
                rest = rest - coordinates[dim] * value.strides[dim]
        return coordinates, rest != 0

    @functools.cached_property
    def written(self) -> "Written | None":
        """The step that wrote them. None for an input, or if the buffer's last write missed any."""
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
        """Returns the elements of an elementwise step's operand that they were made from."""
        return At(view, ravel(self.coordinates, view.shape, self.like))

    @property
    def flat(self) -> Tensor:
        return self.at.flat

    @property
    def at(self) -> At:
        return self.operand(self.result)


def by_stride(value: Value) -> list[int]:
    """Returns its dimensions, from the outermost in memory."""
    dims = range(len(value.shape))
    is_in_order = [s for s, n in zip(value.strides, value.shape, strict=True) if n > 1]
    if is_in_order == sorted(is_in_order, reverse=True):
        return list(dims)
    return sorted(dims, key=lambda dim: -value.strides[dim])


def copied_operand(step: Step, narrows: bool = False) -> View | None:
    """Returns what the step copies or widens or, with `narrows`, rounds to 16 bits or more."""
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
    """Returns the operand and the factor of a step that only scales by a number."""
    if step.name not in ("mul", "div") or step.kwargs.get("rounding_mode"):
        return None
    left, right = step.args[:2]
    if isinstance(right, int | float) and isinstance(left, View) and right:
        return left, 1 / right if step.name == "div" else right
    return None


def scales_channels(step: Step) -> bool:
    """Returns whether it is a batch norm on running statistics, which is a scale and a shift."""
    if step.name in _TRAINING_AT:
        return not step.args[_TRAINING_AT[step.name]]
    return step.name == "_native_batch_norm_legit_no_training"


def uncopied(at: At, narrows: bool = True) -> At:
    while (written := at.written) and (source := copied_operand(written.step, narrows)):
        at = written.operand(source)
    return at


def are_same(one: At, other: At) -> bool:
    """Returns whether they are the same elements of one buffer, at the same moment."""
    is_alike = (one.view.state, one.view.dtype) == (other.view.state, other.view.dtype)
    return is_alike and torch.equal(one.offsets, other.offsets)


def through_join(at: At) -> tuple[Step, At] | None:
    """Returns where they were before a `cat`, a `stack`, or a write to other elements alone.

    None unless that is one place for all of them.
    """
    step, written = at.view.source, at.written
    if step and not written and step.name == "copy" and step.args[0].dtype == at.view.dtype:
        is_untouched = at.nearest_in(step.writes[0].value)[1].all()
        return (step, At(step.args[0].seen_as(at.view.value), at.flat)) if is_untouched else None
    if not (step and written) or step.name not in ("cat", "stack"):
        return None
    coordinates = list(written.coordinates)
    dim = step.argument(1, "dim", 0) % len(coordinates)
    along, start = coordinates.pop(dim), 0
    for piece in (each for each in step.args[0] if each.elements):
        size = piece.shape[dim] if step.name == "cat" else 1
        if start <= along.min() and along.max() < start + size:
            coordinates[dim:dim] = [along - start] if step.name == "cat" else []
            return step, At(piece, ravel(coordinates, piece.shape, written.like))
        start += size
    return None


def onward(at: At, step: Step | None) -> Written | None:
    """Returns where an elementwise step that reads them, without broadcasting, puts its results."""
    if step is None or not step.elementwise:
        return None
    for source in step.reads:
        if source.shape == step.writes[0].shape and (found := at.within(source.value)) is not None:
            return Written(step, step.writes[0], found, at.flat)
    return None


def picked(graph: Graph, written: Written) -> At | None:
    """Returns the elements that a gather or a repeat took them from, if its indices are known."""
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
    """Returns the whole tensor that they are part of, and their coordinates in it."""
    for value in graph.bases[at.view.buffer]:
        if (coordinates := at.within(value)) is not None:
            return at.view.seen_as(value), coordinates
    return None


def source_of(graph: Graph, probe: Probe, at: At, scaled: bool = False) -> Source | None:
    """Returns the earliest tensor that they are a view of, before any copy, widening or repeat."""
    for each, factor in reversed(list(copies(graph, at, scaled, gathers=not probe.is_sparse))):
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


def offsets_of(probe: Probe, at: At) -> Layout:
    """Returns where the elements lie in their buffer."""
    layout = probe.fit(at.offsets)
    if layout is None:
        raise Mismatch(f"{at.view.description} is laid out irregularly")
    return layout


def in_input(graph: Graph, probe: Probe, at: At, axis: int) -> tuple[int, int]:
    """Returns which input they are in, and its dimension along the axis, counted from the last."""
    *_, (earliest, _) = copies(graph, at, scaled=True)
    base = in_base(graph, earliest)
    if base is None or base[0].value not in graph.inputs:
        raise Mismatch("an operand is not an input")
    view, coordinates = base
    moving = [dim for dim, each in enumerate(coordinates) if probe.varies(each, axis)]
    last = max(moving, default=len(coordinates) - 1)
    return graph.inputs.index(view.value), last - len(coordinates)


def copies(
    graph: Graph, start: At, scaled: bool, narrows: bool = False, gathers: bool = True
) -> Iterator[tuple[At, float]]:
    """Yields the same values in ever earlier tensors, each with the factor applied since."""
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
        elif (gathers or step.name == "repeat") and all(
            index.constant for index in step.operands[1:]
        ):
            at = picked(graph, written)
        else:
            return
