"""Finds out what function of a tensor's rows some steps compute, however they spell it.

The steps are run on a few numbers in fp64 that stand for one row. Only smooth operators take part,
and two smooth functions that agree on random numbers are the same. So this proves a match, which
the task's own values cannot: a clamp that they never reach is no smooth operator, and ends it.
"""

import contextlib
import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.layouts import Probe, ravel, unravel
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import aten
from harness.engine.graph.patterns._operation import Elements
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.steps import Graph, State, Step, View
from harness.engine.graph.tracing import At, Written, are_same, by_stride, copied_operand, uncopied

ROWS, COLUMNS = 0, 1  # the axes of a Probe
_SMOOTH = """
    add sub rsub mul div neg reciprocal pow square sqrt rsqrt exp exp2 expm1 log log2 log1p sigmoid
    tanh erf silu gelu addcmul addcdiv
"""
_SMOOTH_OPERATORS = frozenset(_SMOOTH.split())
# One row for each scale. The first gives an epsilon, the second shows where that is added, and the
# last shows a soft cap.
_SCALES, _SAMPLES = (1e-3, 1e-7, 1.0, 3.0, 20.0), 8
# This allows for constants that are written to six digits.
_TOLERANCE = 1e-5
_MOST_STEPS, _MOST_SOURCES, _MOST_MISSES = 48, 5, 256

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Other:
    """An operand that does not follow from the row: a weight, or another tensor of its size."""

    at: At
    values: Tensor


@dataclass(frozen=True, eq=False)
class Derived:
    """A tensor that follows from the row. A statistic has one value where the row has several."""

    at: At
    values: Tensor
    steps: frozenset[Step] = frozenset()
    others: tuple[Other, ...] = ()

    @property
    def is_statistic(self) -> bool:
        return self.values.shape[1] == 1


# It gives a step's results from the row's values in its first operand, and that one's coordinates.
Rule = Callable[["Row", Step, Derived, list[Tensor]], list[Derived]]


class Row:
    """Follows one row of `x` forward. Other operands are weights or, with `gated`, like x."""

    def __init__(
        self,
        graph: Graph,
        probe: Probe,
        x: At,
        free: set[Step],
        others: int = 0,
        gated: bool = False,
        rules: Mapping[str, Rule] | None = None,
    ) -> None:
        self.graph, self.probe, self.length = graph, probe, probe.sizes[COLUMNS]
        self._free, self._most_others, self._is_gated = free, others, gated
        self._rules = {**_RULES, **(rules or {})}
        self._generator = torch.Generator().manual_seed(0)
        self.x = Derived(x, (self.random() + 0.5) * torch.tensor(_SCALES).double()[:, None])
        self._known: dict[State, Derived] = {x.view.state: self.x}
        self._others: list[Other] = []

    def random(self, samples: int = _SAMPLES) -> Tensor:
        return torch.randn(len(_SCALES), samples, dtype=torch.float64, generator=self._generator)

    def elements(self, at: At, *axes: int) -> Elements:
        return Elements(self.probe, at, axes or (ROWS, COLUMNS))

    def longest(self, anchor: Step, match: Callable[[Derived], T | None]) -> T | None:
        """Returns the match of the latest tensor that has one, and that needs the anchor."""
        for derived in reversed(self._follow()):
            is_possible = anchor in derived.steps and self._is_closed(derived)
            if is_possible and (matched := match(derived)):
                return matched
        return None

    def _follow(self) -> list[Derived]:
        """Runs each step that it can among those that read the row, directly or not."""
        queue = [step.index for step in self.graph.readers_of(self.x.at.view)]
        heapq.heapify(queue)
        seen, derived = set[Step](), list[Derived]()
        while queue and len(seen) < _MOST_STEPS:
            step = self.graph.steps[heapq.heappop(queue)]
            if step in seen or step not in self._free or step.is_backward:
                continue
            seen.add(step)
            with contextlib.suppress(Mismatch):
                for each in self._run(step):
                    derived.append(self._known.setdefault(each.at.view.state, each))
                    for reader in self.graph.readers_of(each.at.view):
                        heapq.heappush(queue, reader.index)
        return derived

    def _is_closed(self, result: Derived) -> bool:
        """Returns whether it is a whole tensor, and nothing else needs the rows that led to it."""
        view, last = result.at.view, result.at.view.source
        assert last
        whole = self.probe.sizes[ROWS] * (1 if result.is_statistic else self.length)
        is_widened = copied_operand(last) is not None
        if is_widened or view.elements not in (whole, 1):
            return False
        for step in result.steps - {last}:
            inner = self._known.get(step.writes[0].state)
            if inner and not inner.is_statistic and inner.values is not self.x.values:
                readers = {e for e in self.graph.readers_of(step.writes[0]) if not e.is_backward}
                if self.graph.returns(step.writes[0]) or readers - result.steps:
                    return False
        return True

    def _run(self, step: Step) -> list[Derived]:
        if source := copied_operand(step, narrows=True):
            # To round to less than the row itself has is part of what the task asks for.
            if step.writes[0].dtype.itemsize < self.x.at.view.dtype.itemsize:
                raise Mismatch
            written = self._written(step)
            return [self._derived(written, [source], lambda x: x)]
        is_gate = step.name == "relu" and self._is_x(step.args[0])
        if step.name in _SMOOTH_OPERATORS or is_gate:
            if step.kwargs.get("rounding_mode") or "out" in step.kwargs:
                raise Mismatch
            written = self._written(step)
            apply = functools.partial(getattr(aten, step.name), **step.kwargs)
            return [self._derived(written, step.args, apply)]
        first = step.args[0] if step.args else None
        known = self._known.get(first.state) if isinstance(first, View) else None
        coordinates = known.at.within(step.args[0].value) if known else None
        if known is None or coordinates is None or step.name not in self._rules:
            raise Mismatch
        return self._rules[step.name](self, step, known, coordinates)

    def _is_x(self, view: View) -> bool:
        known = self._known.get(view.state)
        return known is not None and known.values is self.x.values

    def _written(self, step: Step) -> Written:
        """Returns where an elementwise step puts what it makes of the row."""
        result, like = step.writes[0], self.x.at.flat
        placed = {dim: torch.zeros_like(like) for dim, size in enumerate(result.shape) if size == 1}
        for view in step.reads:
            known = self._known.get(view.state)
            own = known.at.within(view.value) if known else None
            for dim, each in enumerate(own or ()):
                if view.shape[dim] > 1 and view.value.strides[dim]:
                    placed.setdefault(dim + len(result.shape) - len(view.shape), each)
        missing = [dim for dim in range(len(result.shape)) if dim not in placed]
        if [result.shape[dim] for dim in missing] == [self.length]:  # a statistic times a weight
            placed[missing.pop()] = self.probe.coordinates[COLUMNS]
        if missing:
            raise Mismatch
        return Written(step, result, [placed[dim] for dim in range(len(result.shape))], like)

    def _derived(
        self, written: Written, args: Sequence[Any], apply: Callable[..., Tensor]
    ) -> Derived:
        operands = [self.operand(written.operand(e)) if isinstance(e, View) else e for e in args]
        return self.combined(written.at, written.step, operands, apply)

    def combined(
        self, at: At, step: Step, operands: Sequence[Any], apply: Callable[..., Tensor]
    ) -> Derived:
        """Returns what a step makes of its operands, which are Derived or plain numbers."""
        derived = [each for each in operands if isinstance(each, Derived)]
        others = tuple(dict.fromkeys(other for each in derived for other in each.others))
        if len(others) > self._most_others or not derived:
            raise Mismatch
        values = apply(*(each.values if isinstance(each, Derived) else each for each in operands))
        return Derived(at, values, frozenset({step}).union(*(e.steps for e in derived)), others)

    def operand(self, at: At) -> Derived:
        """Returns the values of an operand. One that does not follow from the row is random."""
        known = self._known.get(at.view.state)
        if known and are_same(known.at, at):
            return known
        if at.view.constant and at.view.value.distinct == 1:
            with contextlib.suppress(Unknown):
                number = float(evaluate(self.graph, at.view).flatten()[0])
                return Derived(at, torch.full((len(_SCALES), 1), number, dtype=torch.float64))
        at = uncopied(at, narrows=False)
        varies = [self.probe.varies(at.offsets, axis) for axis in (ROWS, COLUMNS)]
        is_like_x = varies[ROWS] or self.probe.sizes[ROWS] == 1
        fits = is_like_x if self._is_gated else not varies[ROWS]
        if not (fits and varies[COLUMNS] and at.view.dtype.is_floating_point):
            raise Mismatch
        other = next((each for each in self._others if are_same(each.at, at)), None)
        if other is None:
            self._others.append(other := Other(at, self.random()))
        return Derived(at, other.values, others=(other,))

    def require_whole_rows(self, view: View, coordinates: list[Tensor], dims: list[int]) -> None:
        """Raises Mismatch unless these dimensions of the view are exactly the row's columns."""
        for dim, each in enumerate(coordinates):
            if self.probe.varies(each, ROWS if dim in dims else COLUMNS):
                raise Mismatch
        if math.prod(view.shape[dim] for dim in dims) != self.length:
            raise Mismatch

    def statistic_at(self, result: View, coordinates: list[Tensor], dims: list[int]) -> At:
        """Returns where a step that reduces these dimensions puts each row's result."""
        if len(result.shape) < len(coordinates):
            coordinates = [each for dim, each in enumerate(coordinates) if dim not in dims]
        return At(result, ravel(coordinates, result.shape, self.x.at.flat))

    def total(self, values: Tensor) -> Tensor:
        """Returns the sum over the row, in which each sample stands for as many columns."""
        return values.mean(1, keepdim=True) * self.length

    def log_softmax(self, values: Tensor) -> Tensor:
        return values - values.logsumexp(1, keepdim=True) - math.log(self.length / _SAMPLES)


def agree(values: Tensor, expected: Tensor) -> bool:
    """Returns whether two functions of the row are the same, at each scale."""
    if values.shape != expected.shape:
        return False
    return bool(((values - expected).abs() <= _TOLERANCE * expected.abs().amax(1, True)).all())


def normalised(values: Tensor, eps: float, centred: bool) -> Tensor:
    values = values - values.mean(1, keepdim=True) if centred else values
    return values * (values.square().mean(1, keepdim=True) + eps).rsqrt()


def reduced_dims(step: Step) -> list[int]:
    """Returns the dimensions of its first operand that a step works along."""
    count = len(step.args[0].shape)
    if step.name in _NORMS:
        return list(range(count - len(step.args[1]), count))
    dims = step.argument(2 if step.name == "linalg_vector_norm" else 1, "dim")
    dims = [dims] if isinstance(dims, int) else dims
    is_listed = isinstance(dims, list | tuple) and dims and count
    return sorted(dim % count for dim in dims) if is_listed else list(range(count))


def _reduce(row: Row, step: Step, source: Derived, coordinates: list[Tensor]) -> list[Derived]:
    dims, values = reduced_dims(step), source.values
    if source.is_statistic or len(step.operands) > 1:
        raise Mismatch
    row.require_whole_rows(step.args[0], coordinates, dims)
    mean = values.mean(1, keepdim=True)
    if step.name in ("amax", "max"):
        # Any number may stand for it, since what matches must not depend on it.
        results = [values.amax(1, keepdim=True) + row.random(1)]
    elif step.name in ("sum", "mean"):
        results = [mean if step.name == "mean" else row.total(values)]
    elif step.name == "logsumexp":
        results = [(values - row.log_softmax(values))[:, :1]]
    elif step.name == "linalg_vector_norm":
        if step.argument(1, "ord", 2) != 2:
            raise Mismatch
        results = [row.total(values.square()).sqrt()]
    else:
        correction = step.kwargs.get("correction")
        if step.args[2:]:  # the older form, with `unbiased`
            correction = step.args[2]
        degrees = row.length - (1 if correction is None else correction)
        variance = row.total((values - mean).square()) / degrees
        results = [variance.sqrt() if "std" in step.name else variance, mean]
    return [
        Derived(
            row.statistic_at(view, coordinates, dims), each, source.steps | {step}, source.others
        )
        for view, each in zip(step.writes, results, strict=False)
    ]


def _normalise(row: Row, step: Step, source: Derived, coordinates: list[Tensor]) -> list[Derived]:
    """Runs one of torch's own softmaxes or norms."""
    if source.is_statistic:
        raise Mismatch
    row.require_whole_rows(step.args[0], coordinates, reduced_dims(step))
    written = Written(step, step.writes[0], coordinates, source.at.flat)
    if step.name not in _NORMS:
        is_log = step.name == "_log_softmax"
        softmax = row.log_softmax if is_log else lambda x: row.log_softmax(x).exp()
        return [row.combined(written.at, step, [source], softmax)]
    centred = step.name == "native_layer_norm"
    eps = step.argument(4 if centred else 3, "eps")
    eps = torch.finfo(step.args[0].dtype).eps if eps is None else eps
    weight, bias = step.argument(2, "weight"), step.argument(3, "bias") if centred else None
    operands = [
        row.operand(written.operand(each)) if each else neutral
        for each, neutral in ((weight, 1), (bias, 0))
    ]

    def norm(x: Tensor, weight: Tensor | int, bias: Tensor | int) -> Tensor:
        return normalised(x, eps, centred) * weight + bias

    return [row.combined(written.at, step, [source, *operands], norm)]


_NORMS = ("native_layer_norm", "_fused_rms_norm")
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
_MOMENTS = ("sum", "mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm")
_RULES: dict[str, Rule] = {
    **dict.fromkeys([*_MOMENTS, "amax", "max", "logsumexp"], _reduce),
    **dict.fromkeys([*_NORMS, *_SOFTMAXES], _normalise),
}
# The steps of which a norm, or a softmax, has at least one.
OF_NORMS, OF_SOFTMAXES = (*_MOMENTS, *_NORMS), (*_SOFTMAXES, "amax", "max", "logsumexp", "sum")


def find_on_rows(
    graph: Graph,
    steps: list[Step],
    anchors: Iterable[str],
    read: Callable[[Probe, At, Step, set[Step]], Pattern | None],
) -> Iterator[Pattern]:
    """Tries `read` at each step of these names, on each tensor that could be the pattern's input.

    It is given the rows of that tensor, the step, and the steps that no pattern has yet.
    """
    free, misses = set(steps), 0
    for anchor in (each for each in steps if each.name in anchors and not each.is_backward):
        if anchor not in free or misses > _MOST_MISSES or not (rows := _rows_read_by(anchor)):
            continue
        probe, at = rows
        tried = (read(probe, source, anchor, free) for source in _sources(at))
        if pattern := next(filter(None, tried), None):
            free -= {step for step in pattern.steps if not copied_operand(step)}
            yield pattern
        else:
            misses += 1


def _rows_read_by(step: Step) -> tuple[Probe, At] | None:
    """Returns a step's first operand as rows, in the order in which they lie in memory."""
    view = step.args[0]
    if not (isinstance(view, View) and view.dtype.is_floating_point and view.shape):
        return None
    columns = [len(view.shape) - 1] if step.elementwise else reduced_dims(step)
    rows = [dim for dim in by_stride(view.value) if dim not in columns]
    sizes = [[view.shape[dim] for dim in dims] for dims in (rows, columns)]
    if math.prod(sizes[COLUMNS]) < 2 or not view.elements or view.constant:
        return None
    probe = Probe(*map(math.prod, sizes), sparse=True)
    digits = [
        each for axis in (ROWS, COLUMNS) for each in unravel(probe.coordinates[axis], sizes[axis])
    ]
    coordinates = dict(zip([*rows, *columns], digits, strict=True))
    flat = ravel([coordinates[dim] for dim in sorted(coordinates)], view.shape, digits[0])
    return probe, At(view, flat)


def _sources(at: At) -> Iterator[At]:
    """Yields the tensor, and then those of its size that smooth steps made it from."""
    pending, seen = [at], set[State]()
    while pending and len(seen) < _MOST_SOURCES:
        at = uncopied(pending.pop(0), narrows=False)
        if at.view.state in seen:
            continue
        seen.add(at.view.state)
        yield at
        written = at.written
        if written and (
            written.step.name in _SMOOTH_OPERATORS or copied_operand(written.step, narrows=True)
        ):
            alike = (e for e in written.step.reads if e.value.distinct == written.result.elements)
            pending += map(written.operand, alike)
