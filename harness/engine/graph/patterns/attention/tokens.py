"""Finds which tokens of a packed or paged tensor one turn of a loop reads, and where it writes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.layouts import Layout, Probe, ravel
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import (
    At,
    Source,
    Written,
    by_stride,
    copied_operand,
    in_base,
    onward,
    picked,
    scalar_factor,
)

_JOINS = ("cat", "stack")


@dataclass(frozen=True)
class Traced:
    """`factor` times some elements of a whole tensor."""

    view: View
    coordinates: list[Tensor]
    factor: float = 1
    is_gathered: bool = False  # by indices that are data

    def without(self, probe: Probe, dims: list[int]) -> tuple[Source, Layout]:
        """The layout within one token, and that of the tokens, which lie along these dimensions."""
        shape, order = self.view.shape, by_stride(self.view.value)
        strides = {
            dim: math.prod(shape[d] for d in order[at + 1 :]) for at, dim in enumerate(order)
        }
        within = torch.zeros_like(self.coordinates[0])
        for dim in (each for each in order if each not in dims):
            within += self.coordinates[dim] * strides[dim]
        layout = probe.fit(within)
        if layout is None:
            raise Mismatch("its heads are laid out irregularly")
        tokens = Layout(0, tuple(((shape[dim], strides[dim]),) for dim in dims))
        return Source(self.view, order, layout, self.factor), tokens


def traced(graph: Graph, at: At, after: int) -> Traced:
    """Back through copies and gathers, and through the joins that come after that step."""
    factor, is_gathered = 1.0, False
    while written := at.written:
        step = written.step
        if source := copied_operand(step):
            at = written.operand(source)
        elif scaled := scalar_factor(step):
            at, factor = written.operand(scaled[0]), factor * scaled[1]
        elif step.name in _JOINS and step.index > after:
            found = _through_join(graph, written, after)
            return Traced(found.view, found.coordinates, factor * found.factor, found.is_gathered)
        elif earlier := picked(graph, written):
            at = earlier
            is_gathered |= not all(each.constant for each in step.operands[1:])
        else:
            break
    base = in_base(graph, at)
    if base is None:
        raise Mismatch("a sequence is no part of a whole tensor")
    return Traced(*base, factor, is_gathered)


def _pieces(step: Step) -> Iterator[tuple[View, int, int]]:
    """Each with the dimension along which they are joined, and where it starts there."""
    dim, start = step.argument(1, "dim", 0) % len(step.result.shape), 0
    for piece in (each for each in step.args[0] if each.elements):
        yield piece, dim, start
        start += piece.shape[dim] if step.name == "cat" else 1


def _through_join(graph: Graph, written: Written, after: int) -> Traced:
    parts = []
    for piece, dim, start in _pieces(written.step):
        shape = list(written.result.shape)
        shape[dim] = piece.shape[dim] if written.step.name == "cat" else 1
        along = written.coordinates[dim] - start
        inside = (along >= 0) & (along < shape[dim])
        own = [(along if d == dim else each)[inside] for d, each in enumerate(written.coordinates)]
        if inside.any():
            parts.append((inside, traced(graph, At(piece, ravel(own, shape, own[0])), after)))
    first = parts[0][1]
    if any(part.view.value != first.view.value for _, part in parts):
        raise Mismatch("a sequence is joined from several tensors")
    coordinates = [torch.zeros_like(written.like) for _ in first.coordinates]
    for inside, part in parts:
        for whole, own_part in zip(coordinates, part.coordinates, strict=True):
            whole[inside] = own_part
    return Traced(first.view, coordinates, first.factor, any(p.is_gathered for _, p in parts))


@dataclass(frozen=True)
class Destination:
    written: At  # the elements, as they are just before they go there
    whole: Traced  # where they are once the loop has ended
    fill: float  # what the tensor holds for a sequence that is skipped


def destination(graph: Graph, at: At, only_copies: bool) -> Destination | None:
    """Forward through elementwise steps, to the tensor that gathers the loop's results."""
    for step in graph.readers_of(at.view):
        if step.name in _JOINS:
            return _joined(step, at)
        if (written := onward(at, step)) is None:
            continue
        if step.name == "copy" and written.result.bytes < written.result.buffer.bytes:
            return _written_into(graph, at, written)
        goes_on = copied_operand(step, narrows=True) or not only_copies
        if goes_on and (found := destination(graph, written.at, only_copies)):
            return found
    return None


def _joined(step: Step, at: At) -> Destination | None:
    for piece, dim, start in _pieces(step):
        if (coordinates := at.within(piece.value)) is not None:
            if step.name == "stack":
                coordinates.insert(dim, torch.zeros_like(at.flat))
            coordinates[dim] = coordinates[dim] + start
            return Destination(at, Traced(step.result, coordinates), 0)
    return None


def _written_into(graph: Graph, at: At, written: Written) -> Destination | None:
    buffer, fill = written.result.buffer, 0
    last = written.step
    for step in (each for each in graph.steps if any(e.buffer is buffer for e in each.writes)):
        is_partial = step.writes[0].bytes < buffer.bytes
        if step.index > written.step.index and not is_partial:
            break
        last, fill = step, fill if step.fill is None else step.fill
    whole = graph.bases[buffer][0]
    coordinates = written.at.within(whole)
    if coordinates is None:
        return None
    return Destination(at, Traced(View(whole, last, False), coordinates), fill)


def token_ids(found: Traced, dims: list[int], line: Tensor) -> Tensor:
    """Counted along these dimensions together, at these points."""
    shape = [found.view.shape[dim] for dim in dims]
    return ravel([found.coordinates[dim][line] for dim in dims], shape, line)
