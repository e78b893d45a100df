"""Lifts a tensor of a graph to a network, by following its coordinates back through the steps."""

import contextlib
import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.plans.networks import (
    Affine,
    Atom,
    Index,
    Leaf,
    Network,
    Term,
    size_of,
    weighted,
    wider,
)
from harness.engine.graph.sparsity import densities_of
from harness.engine.graph.steps import Graph, Step, Value, View
from harness.engine.graph.tracing import by_stride

Coordinates = Sequence[Affine]
_MOST_TERMS, _MOST_FACTORS, _MOST_VISITS = 8, 16, 200
_MOST_DENSE, _MOST_SLICES = 0.5, 4
# The operators for whose sake elements are set to infinity, and those that take one as a bound.
_ENDS_INFINITY = re.compile(
    r"exp|_(safe_)?softmax|\w*attention|sigmoid|tanh|relu|logsumexp|a?(max|min)|topk"
    r"|clamp|nan_to_num|linalg_vector_norm"
)


@dataclass(frozen=True)
class Rule:
    """How to lift one operator. It raises Mismatch for a form that it does not take."""

    lift: Callable[["Lifter", Step, Coordinates], Network]
    # Whether lifting the step can only help. The search decides for any other.
    is_free: Callable[["Lifter", Step], bool] = lambda lifter, step: False


@dataclass(frozen=True)
class Lifted:
    network: Network
    coordinates: Coordinates  # of the root
    frontier: list[Step]  # those that could be lifted too
    visits: int


class _Split(Exception):
    """An index runs over two dimensions of some tensor, and has to be counted in two digits."""

    def __init__(self, index: Index, inner: int) -> None:
        self.index, self.inner = index, inner


class Lifter:
    def __init__(self, graph: Graph, rules: Mapping[str, Rule], elementwise: Rule) -> None:
        self.graph, self._rules, self._elementwise = graph, rules, elementwise
        self._densities, self._infinite = densities_of(graph), _infinite_steps(graph)
        self._splits: dict[Index, int] = {}
        self._opened: frozenset[Step] | None = None
        self._frontier: dict[Step, None] = {}
        self._counts: Counter[int] = Counter()
        self._parts_read: dict[Step, set[object]] = defaultdict(set)  # of each product
        self._visits = 0

    def is_one_hot(self, step: Step | None) -> bool:
        """Returns whether its result is one-hot, or is made of a few tensors that are."""
        return self._densities[step] <= _MOST_DENSE

    def rule_for(self, step: Step) -> Rule | None:
        is_random = torch.Tag.nondeterministic_seeded in getattr(step.func, "tags", ())
        if is_random or "out" in step.kwargs or step.writes[0].dtype.is_complex:
            return None
        elementwise = self._elementwise if step.elementwise else None
        # Rules write zeros as a product with a mask, which would turn an infinity into NaN.
        if step in self._infinite:
            return elementwise
        return self._rules.get("fill" if step.fill is not None else step.name, elementwise)

    @functools.cached_property
    def input_widths(self) -> dict[Step | None, int]:
        """For each step, the bytes of the widest floating-point input that it depends on."""
        widths: dict[Step | None, int] = {}
        for step in self.graph.steps:
            given = (e for e in step.reads if e.buffer.is_input and e.dtype.is_floating_point)
            behind = (widths.get(each.source, 0) for each in step.reads)
            widths[step] = max([0, *(each.dtype.itemsize for each in given), *behind])
        return widths

    def lift(self, root: View, opened: frozenset[Step] | None) -> Lifted:
        """Lifts the root through the free steps and these others, or through all if None."""
        self._opened, self._splits = opened, {}
        while True:
            self._frontier, self._visits = {}, 0
            self._counts, self._parts_read = Counter(), defaultdict(set)
            coordinates = [self.index(None, size) for size in root.shape]
            try:
                network = self.read(root, coordinates).simplified()
            except _Split as split:
                self._splits[split.index] = split.inner
                continue
            if any(len(parts) > 1 for parts in self._parts_read.values()):
                # A later pass finds one gather that serves both.
                raise Mismatch("it would take parts of one product apart")
            return Lifted(network, coordinates, list(self._frontier), self._visits)

    def index(self, step: Step | None, size: int) -> Affine:
        """Returns a new index, in as many digits as it is known to need."""
        number = step.index if step else -1
        self._counts[number] += 1
        return Affine.of(*self._digits_of(Index((number, self._counts[number]), size)))

    def _digits_of(self, index: Index) -> list[Index]:
        if index not in self._splits:
            return [index]
        return [e for part in index.digits(self._splits[index]) for e in self._digits_of(part)]

    def operand(self, view: View | float, at: Coordinates) -> Network:
        """Reads an operand that is broadcast to a result's coordinates."""
        if not isinstance(view, View):
            if isinstance(view, complex) or not math.isfinite(view):
                raise Mismatch
            return Network((Term(view),), torch.bool)
        return self.read(view, broadcast(at, view.shape))

    def read(self, view: View, at: Coordinates) -> Network:
        """Returns the network of these elements: that of their step, or else the tensor itself."""
        step, self._visits = view.source, self._visits + 1
        rule = self.rule_for(step) if step and self._visits < _MOST_VISITS else None
        if step and rule and (inner := self.moved(view, at, step.writes[0].value)) is not None:
            is_partial = reads_part(step, inner)
            is_open = rule.is_free(self, step) or self._opened is None or step in self._opened
            if not is_open:
                self._frontier[step] = None
            # Of any elementwise step, only the part that is read needs to be worked out.
            rules = [rule] * is_open + [self._elementwise] * (is_partial and step.elementwise)
            for each in rules:
                with contextlib.suppress(Mismatch):
                    return self._lifted(step, each, inner, is_partial)
        return Network((Term(1, (self.leaf(view, at),)),), view.dtype)

    def _lifted(self, step: Step, rule: Rule, at: Coordinates, is_partial: bool) -> Network:
        if step.matrix_flops and _picks_from_slices(step, at):
            raise Mismatch  # a later pass finds one gather of whole rows, for all their slices
        network = rule.lift(self, step, at)
        if len(network.terms) > _MOST_TERMS:
            network = network.simplified()
        if len(network.terms) > _MOST_TERMS or any(
            len(term.factors) > _MOST_FACTORS for term in network.terms
        ):
            raise Mismatch
        if step.matrix_flops and is_partial:
            self._parts_read[step].add(tuple(at))
        dtype = wider(network.dtype, step.writes[0].dtype)
        return dataclasses.replace(network, dtype=dtype, steps=network.steps | {step})

    def leaf(self, view: View, at: Coordinates) -> Leaf:
        """Returns the elements as those of the whole tensor that they lie in, where it can."""
        for base in self.graph.bases[view.buffer]:
            if (inner := self.moved(view, at, base)) is not None:
                return Leaf(base, view.source, tuple(inner))
        own = (e if stride else Affine() for e, stride in zip(at, view.value.strides, strict=True))
        return Leaf(view.value, view.source, tuple(own))

    def moved(self, view: View, at: Coordinates, to: Value) -> list[Affine] | None:
        """Returns the coordinates that elements of a view have in another view of the buffer."""
        value = view.value
        if (to.buffer, to.dtype, to.lazily) != (value.buffer, value.dtype, value.lazily):
            return None
        if to == value and all(value.strides):
            return list(at)
        position, order = weighted(at, value.strides) + (value.offset - to.offset), by_stride(to)
        try:
            parts = _divided(position, [(to.shape[dim], to.strides[dim]) for dim in order])
        except Mismatch:
            return None
        return [parts[order.index(dim)] for dim in range(len(order))]


def _infinite_steps(graph: Graph) -> set[Step]:
    """Returns the steps whose results hold an infinity that the reference has put there."""
    infinite: set[Step] = set()
    for step in graph.steps:
        given = (step.fill, *step.args, *step.kwargs.values())
        makes_one = any(isinstance(each, float) and not math.isfinite(each) for each in given)
        reads_one = any(view.source in infinite for view in step.reads)
        can_hold_one = any(view.dtype.is_floating_point for view in step.writes)
        if (makes_one or reads_one) and can_hold_one and not _ENDS_INFINITY.match(step.name):
            infinite.add(step)
    return infinite


def broadcast(at: Coordinates, shape: Sequence[int]) -> list[Affine]:
    last = at[len(at) - len(shape) :]
    return [each if size > 1 else Affine() for each, size in zip(last, shape, strict=True)]


def unravelled(coordinate: Affine, sizes: Sequence[int]) -> list[Affine]:
    """Returns the digits of a coordinate that runs over several dimensions."""
    return _divided(coordinate, [(n, math.prod(sizes[at + 1 :])) for at, n in enumerate(sizes)])


def _divided(position: Affine, dims: Sequence[tuple[int, int]]) -> list[Affine]:
    """Returns a coordinate for each size and stride, of which the largest stride comes first."""
    offset, steps, coordinates = position.offset, dict(position.steps), []
    if offset < 0 or min(steps.values(), default=0) < 0:
        raise Mismatch
    for size, stride in dims:
        own: dict[Atom, int] = {}
        start = 0
        if size > 1 and stride:
            start, offset = divmod(offset, stride)
            for atom in steps:
                own[atom], steps[atom] = divmod(steps[atom], stride)
        coordinates.append(Affine(start, own))
    if offset or any(steps.values()):
        raise Mismatch
    for coordinate, (size, _) in reversed(list(zip(coordinates, dims, strict=True))):
        if not coordinate.is_under(size):
            for atom, by in coordinate.steps.items():
                inner = size // by
                is_even = size % by == 0 and 1 < inner < atom.size and atom.size % inner == 0
                if isinstance(atom, Index) and is_even:
                    raise _Split(atom, inner)
            raise Mismatch
    return coordinates


def reads_part(step: Step, at: Coordinates) -> bool:
    """Returns whether no more than half of the step's result is read."""
    indices = frozenset[Index]().union(*(each.indices for each in at))
    return 2 * size_of(indices) <= step.writes[0].elements


def _picks_from_slices(step: Step, at: Coordinates) -> bool:
    sides = zip(at, step.writes[0].shape, strict=True)
    has_slice = any(
        not e.picks and 1 < size / size_of(e.indices) <= _MOST_SLICES for e, size in sides
    )
    return has_slice and any(each.picks for each in at)
