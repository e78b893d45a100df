"""Finds the cheapest order in which to contract a network, by an exact search over subsets."""

import enum
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.plans.forms import TermForm, Window, forms_of
from harness.engine.graph.plans.model import ATOMIC_BYTES, Model, width_of
from harness.engine.graph.plans.networks import (
    Affine,
    Applied,
    Factor,
    Index,
    Leaf,
    Network,
    Pick,
    Term,
    size_of,
)
from harness.engine.tensors import dtype_name

_MOST_OPERANDS = 7
_PICKED = -4  # the first part of the name of an index that stands for a pick
_ALIGNMENT = 8  # of a grouped product's sizes

Indices = frozenset[Index]


class Making(enum.Enum):
    FACTOR = enum.auto()
    MULTIPLY = enum.auto()
    SUM = enum.auto()
    MATMUL = enum.auto()
    GATHER = enum.auto()
    GROUPED = enum.auto()
    CONVOLVE = enum.auto()


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor on the way to a term's result, and how it is made."""

    making: Making
    indices: Indices
    us: float  # with all that it is made of
    is_lazy: bool  # it is in no memory, unless a product needs it there
    operands: tuple["Node", ...] = ()
    # Its indices that a gather has yet to replace by these picks.
    picks: tuple[tuple[Index, Pick], ...] = ()
    factor: Factor | None = None
    inner: tuple["Order", ...] = ()  # of an Applied's operands

    @functools.cached_property
    def size(self) -> int:
        return size_of(self.indices)

    @functools.cached_property
    def key(self) -> object:
        """Equal for nodes that make the same of the same tensors, whatever their indices' names."""
        if isinstance(leaf := self.factor, Leaf):
            return leaf.value, leaf.source, self.size, tuple(e.offset for e in leaf.coordinates)
        return (self.making, self.size, *(e.key for e in self.operands)) if self.operands else self

    def results_us(self) -> Iterator[tuple[object, float]]:
        """Yields the key and the own time of itself, and of all that it is made from."""
        yield self.key, self.us - sum(each.us for each in self.operands)
        for each in self.operands:
            yield from each.results_us()

    @functools.cached_property
    def rows(self) -> Indices:
        """The indices that its picks depend on."""
        return Indices().union(*(pick.source.indices for _, pick in self.picks))


@dataclass(frozen=True)
class Part:
    """One of a network's terms in its cheapest form. A number has None for its node."""

    form: TermForm
    nodes: tuple[Node | None, ...]
    us: float


@dataclass(frozen=True)
class Order:
    network: Network
    parts: tuple[Part, ...]
    us: float
    is_lazy: bool


class Orderer:
    """`precision` is that of products whose operands do not say. `effort` counts what was tried."""

    def __init__(self, model: Model, precision: str) -> None:
        self._model, self._usual = model, precision
        self._orders: dict[Network, Order] = {}
        self.effort = 0

    def order(self, network: Network) -> Order:
        """Raises Mismatch for a network that is too large to search."""
        if network not in self._orders:
            precision = precision_of(network, self._usual)
            parts = tuple(self._cheapest(term, precision) for term in network.terms)
            us, nodes = sum(e.us for e in parts), [node for e in parts for node in e.nodes if node]
            if len(nodes) > 1:
                read = sum(each.size for each in nodes if not each.is_lazy) * width_of(precision)
                us += self._model.moving_us(read)
                us += self._model.vector_us((len(nodes) - 1) * size_of(network.indices))
            is_lazy = len(nodes) != 1 or (nodes[0].is_lazy and not parts[0].form.slots)
            self._orders[network] = Order(network, parts, us, is_lazy)
        return self._orders[network]

    def _cheapest(self, term: Term, precision: str) -> Part:
        parts = []
        for form in forms_of(term):
            rows = Indices().union(*(slot.indices for _, slot in form.slots))
            try:
                nodes = tuple(
                    _Search(self, self._model, each, form.windows, precision).best()
                    for each in form.terms
                )
            except Mismatch:
                continue
            us = sum(node.us for node in nodes if node)
            if form.slots:
                added = size_of(rows | form.terms[0].indices) * ATOMIC_BYTES
                us += self._model.moving_us(added + 2 * size_of(term.indices) * width_of(precision))
            parts.append(Part(form, nodes, us))
        if not parts:
            raise Mismatch
        return min(parts, key=lambda part: part.us)


def precision_of(network: Network, usual: str) -> str:
    """Returns the precision that holds all of a network's operands."""
    given = {leaf.value.buffer.precision for leaf in network.leaves()} - {None, "fp8", "int8"}
    widest = max(sorted(map(str, given)), key=width_of, default=usual)
    widest = min(widest, dtype_name(network.dtype) or widest, key=width_of)
    return usual if (widest, usual) == ("fp32", "tf32") else widest


class _Search:
    def __init__(
        self,
        orderer: Orderer,
        model: Model,
        term: Term,
        windows: tuple[Window, ...],
        precision: str,
    ) -> None:
        self._orderer, self._model, self._windows = orderer, model, windows
        self._precision, self._width = precision, width_of(precision)
        self._operands = self._merged([self._of(each, at) for at, each in enumerate(term.factors)])
        given = Indices().union(*(each.indices for each in self._operands))
        is_convolved = all(each.source in given and each.tap in given for each in windows)
        if len(self._operands) > _MOST_OPERANDS or not is_convolved:
            raise Mismatch
        self._outputs = term.indices | {each.place for each in windows}

    def _of(self, factor: Factor, number: int) -> Node:
        model, size = self._model, size_of(factor.indices)
        if isinstance(factor, Applied):
            inner = tuple(self._orderer.order(each) for each in factor.operands)
            read = sum(size_of(e.network.indices) for e in inner if not e.is_lazy) * self._width
            us = sum(each.us for each in inner) + model.vector_us(size) + model.moving_us(read)
            return Node(Making.FACTOR, factor.indices, us, True, factor=factor, inner=inner)
        if not isinstance(factor, Leaf):
            return Node(Making.FACTOR, factor.indices, model.vector_us(size), True, factor=factor)
        picks = tuple(
            (Index((_PICKED, number, at), e.size), e) for at, e in enumerate(factor.picks)
        )
        leaf = _unpicked(factor, picks)
        if not _needs_copy(leaf):
            return Node(Making.FACTOR, leaf.indices, 0, False, picks=picks, factor=leaf)
        read = min(size, size_of(leaf.indices), leaf.value.elements) * leaf.value.dtype.itemsize
        return Node(
            Making.FACTOR, leaf.indices, model.moving_us(read), True, picks=picks, factor=leaf
        )

    def _merged(self, nodes: list[Node]) -> list[Node]:
        """Multiplies the factors that have the same indices, which is never worse done later."""
        merged: dict[object, Node] = {}
        for node in nodes:
            key = node if node.picks else node.indices
            merged[key] = self._multiplied(merged[key], node) if key in merged else node
        return list(merged.values())

    def best(self) -> Node | None:
        count = len(self._operands)
        # For each subset, its cheapest node with each set of picks that are yet to be gathered.
        table: dict[int, dict[object, Node]] = {}
        for subset in sorted(range(1, 2**count), key=int.bit_count):
            needed, best = self._needed(subset), dict[object, Node]()
            table[subset] = best
            for made in self._ways(subset, table, needed):
                for node in self._finished(made, needed):
                    if node.picks not in best or node.us < best[node.picks].us:
                        best[node.picks] = node
        whole = table[2**count - 1].get(()) if count else None
        if count and not (whole and whole.indices <= self._outputs):
            raise Mismatch
        return whole

    def _needed(self, subset: int) -> Indices:
        """Returns the indices that the result or the other operands have."""
        others = (node for at, node in enumerate(self._operands) if not subset >> at & 1)
        return self._outputs.union(*(node.indices | node.rows for node in others))

    def _ways(
        self, subset: int, table: dict[int, dict[object, Node]], needed: Indices
    ) -> Iterator[Node]:
        if subset.bit_count() == 1:
            yield self._operands[subset.bit_length() - 1]
        part = (subset - 1) & subset
        while part > subset ^ part:
            for a, b in itertools.product(table[part].values(), table[subset ^ part].values()):
                self._orderer.effort += 1
                yield from self._contracted(a, b, needed)
            part = (part - 1) & subset

    def _kept(self, node: Node, needed: Indices) -> Indices:
        """Returns the indices that cannot be summed yet."""
        waiting = [index for each in self._windows for index in (each.source, each.tap)]
        return needed.union(waiting, node.rows, (index for index, _ in node.picks))

    def _finished(self, node: Node, needed: Indices) -> Iterator[Node]:
        """Yields the node with all summed that can be and, if it has picks, gathered too."""
        yield (node := self._summed(node, needed))
        if node.picks:
            indices = node.indices - {index for index, _ in node.picks} | node.rows
            us = node.us + self._model.moving_us(size_of(indices) * self._width)
            yield self._summed(Node(Making.GATHER, indices, us, True, (node,)), needed)

    def _read_us(self, node: Node) -> float:
        return 0 if node.is_lazy else self._model.moving_us(node.size * self._width)

    def _summed(self, node: Node, needed: Indices) -> Node:
        kept = node.indices & self._kept(node, needed)
        if kept == node.indices:
            return node
        us = node.us + self._read_us(node) + self._model.vector_us(node.size)
        us += self._model.moving_us(size_of(kept) * self._width)
        return Node(Making.SUM, kept, us, False, (node,), node.picks)

    def _multiplied(self, a: Node, b: Node) -> Node:
        indices = a.indices | b.indices
        us = a.us + b.us + self._read_us(a) + self._read_us(b)
        us += self._model.vector_us(size_of(indices))
        return Node(Making.MULTIPLY, indices, us, True, (a, b), a.picks + b.picks)

    def _product(
        self, making: Making, a: Node, b: Node, indices: Indices, flops: float, groups: int = 1
    ) -> Node:
        moved = (a.size + b.size + size_of(indices)) * self._width
        stored = sum(each.size for each in (a, b) if each.is_lazy) * self._width
        us = a.us + b.us + self._model.moving_us(stored)
        us += self._model.product_us(flops, self._precision, moved, groups)
        return Node(making, indices, us, False, (a, b), a.picks + b.picks)

    def _contracted(self, a: Node, b: Node, needed: Indices) -> Iterator[Node]:
        both = a.indices | b.indices
        sources, taps = ({getattr(e, role) for e in self._windows} for role in ("source", "tap"))
        if both & sources and both & taps:
            yield from self._convolved(*((a, b) if a.indices & sources else (b, a)), needed)
            return
        if a.picks and b.picks:
            return
        for weights, rows in ((a, b), (b, a)):
            yield from self._grouped(rows, weights, needed)
        multiplied = self._multiplied(a, b)
        summed = (a.indices & b.indices) - self._kept(multiplied, needed)
        if summed and a.indices - b.indices and b.indices - a.indices:
            yield self._product(Making.MATMUL, a, b, both - summed, 2 * size_of(both))
        else:
            yield multiplied

    def _grouped(self, rows: Node, weights: Node, needed: Indices) -> Iterator[Node]:
        """Yields a grouped product, in which each row meets the weights that it picks."""
        if len(weights.picks) != 1 or self._precision != "bf16":
            return
        [(expert, _)] = weights.picks
        summed = weights.indices & rows.indices
        columns = weights.indices - summed - {expert}
        sizes = size_of(summed), size_of(columns)
        if summed & needed or weights.indices & weights.rows or any(n % _ALIGNMENT for n in sizes):
            return
        every = rows.indices | weights.rows
        indices, count = every - summed | columns, size_of(every - summed)
        used = min(1, size_of(weights.rows) / expert.size) * weights.size
        # The rows are sorted for the product, and its results are put back in their order.
        moved = (used + count * sum(sizes)) * self._width
        sorting = (
            2 * count * sizes[0] + count * sizes[1] + weights.is_lazy * weights.size
        ) * self._width
        us = rows.us + weights.us + self._model.moving_us(sorting)
        us += self._model.product_us(2 * count * sizes[0] * sizes[1], self._precision, moved)
        yield Node(Making.GROUPED, indices, us, True, (rows, weights))

    def _convolved(self, image: Node, weights: Node, needed: Indices) -> Iterator[Node]:
        sources, taps, places = (
            frozenset(getattr(each, role) for each in self._windows)
            for role in ("source", "tap", "place")
        )
        both = image.indices | weights.indices
        is_apart = (
            sources <= image.indices - weights.indices and taps <= weights.indices - image.indices
        )
        if (
            not is_apart
            or image.picks
            or weights.picks
            or both & places
            or needed & (sources | taps)
        ):
            return
        shared = image.indices & weights.indices
        indices = both - sources - taps - (shared - needed) | places
        is_transposed = self._windows[0].cropped is not None
        flops = 2 * size_of(both if is_transposed else both - sources | places)
        yield self._product(
            Making.CONVOLVE, image, weights, indices, flops, size_of(shared & needed)
        )


def _unpicked(leaf: Leaf, picks: tuple[tuple[Index, Pick], ...]) -> Leaf:
    """Returns the leaf with an index of its own in the place of each pick."""
    return leaf.renamed({pick: Affine.of(index) for index, pick in picks})


def _needs_copy(leaf: Leaf) -> bool:
    """Returns whether a product could not read it where it lies."""
    strides = leaf.value.strides
    steps = [
        by * stride
        for e, stride in zip(leaf.coordinates, strides, strict=True)
        for by in e.steps.values()
    ]
    is_cast = leaf.value.dtype.itemsize == 1 or not leaf.value.dtype.is_floating_point
    overlaps = size_of(leaf.indices) > leaf.value.elements
    return bool(leaf.padding) or is_cast or overlaps or min(steps, default=1) > 1
