"""A rotary embedding: pairs of elements along the last dimension, each turned by an angle."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.codegen.text import Located
from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.layouts import Layout, Probe, ravel
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.patterns._operation import Operation
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.steps import Graph, Step, Value, View
from harness.engine.graph.tracing import (
    At,
    are_same,
    copied_operand,
    offsets_of,
    through_join,
    uncopied,
)

ORDER = 45  # before a norm takes the sum in it for a residual's
_LAST_STEPS = ("add", "addcmul", "cat", "stack", "copy")
_MOST_MISSES = 256


@dataclass(frozen=True)
class _Product:
    sign: int
    factors: tuple[At, At]


@dataclass(frozen=True)
class _Turn:
    """The first half is x0·cos0 − x1·sin0, and the second x1·cos1 + x0·sin1."""

    probe: Probe  # the leading dimensions, and the pairs
    results: tuple[At, At]
    x: tuple[At, At]
    cos: tuple[At, At]
    sin: tuple[At, At]
    is_interleaved: bool
    has_usual_signs: bool = True
    is_complex: bool = False  # then `cos` holds both tables


def find(graph: Graph, steps: list[Step]) -> Iterator[Pattern]:
    free, misses = set(steps), 0
    for step in reversed(steps):
        if step not in free or step.is_backward or misses > _MOST_MISSES or not _could_end(step):
            continue
        own = {step}
        with contextlib.suppress(Mismatch):
            turn = _complex_turn(graph, step) if step.name == "mul" else _turn(graph, step, own)
            free -= own
            yield _Rotary(graph, turn, own)
            continue
        misses += 1


def _could_end(step: Step) -> bool:
    """Returns whether its result could be made of products. It follows no element."""
    if step.name == "mul":
        return step.writes[0].dtype.is_complex
    if step.name not in _LAST_STEPS or not step.writes[0].dtype.is_floating_point:
        return False
    read = step.args[1:] if step.name == "copy" else step.reads
    return len(read) <= 3 and (step.name == "addcmul" or all(map(_has_product, read)))


def _has_product(view: View, depth: int = 3) -> bool:
    step = view.source
    if step is None or not depth or step.name in ("mul", "addcmul"):
        return step is not None and depth > 0
    is_passed_on = step.name in ("add", "sub", "neg") or copied_operand(step, narrows=True)
    return bool(is_passed_on) and _has_product(step.reads[-1], depth - 1)


def _turn(graph: Graph, step: Step, own: set[Step]) -> _Turn:
    """Reads the two halves of a step's result. The steps that make them are added to `own`."""
    whole = step.writes[0].seen_as(graph.bases[step.writes[0].buffer][0])
    view = whole if step.name == "copy" else step.writes[0]
    shape = view.shape
    if step.name == "stack" and len(shape) > 2:
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if len(shape) < 2 or shape[-1] % 2 or not view.elements:
        raise Mismatch
    for is_interleaved in (False, True):
        probe, results = _halves(view, shape, is_interleaved)
        steps: set[Step] = set()
        with contextlib.suppress(Mismatch):
            first, second = (_products(each, 1, steps) for each in results)
            turn = _paired(probe, results, first, second, is_interleaved)
            own |= steps
            return turn
    raise Mismatch


def _halves(view: View, shape: tuple[int, ...], is_interleaved: bool) -> tuple[Probe, Any]:
    probe = Probe(*shape[:-1], shape[-1] // 2, sparse=True)
    *leading, pair = probe.coordinates
    lasts = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + shape[-1] // 2)
    return probe, tuple(At(view, ravel([*leading, last], shape, pair)) for last in lasts)


def _moved(at: At, sign: int, steps: set[Step]) -> tuple[At, int]:
    """Follows elements back through copies, joins and changes of sign."""
    while True:
        written = at.written
        if written and (source := copied_operand(written.step, narrows=True)):
            step, at = written.step, written.operand(source)
        elif written and written.step.name == "neg":
            step, at, sign = written.step, written.operand(written.step.args[0]), -sign
        elif joined := through_join(at):
            step, at = joined
        else:
            return at, sign
        steps.add(step)


def _products(at: At, sign: int, steps: set[Step]) -> list[_Product]:
    """Returns the products whose sum these elements are. There may be no more than two."""
    at, sign = _moved(at, sign, steps)
    written = at.written
    if not written or written.step.kwargs or len(written.step.operands) < len(written.step.args):
        raise Mismatch
    step, operands = written.step, [written.operand(each) for each in written.step.operands]
    steps.add(step)
    if step.name in ("add", "sub"):
        signs = sign, sign if step.name == "add" else -sign
        return [_product(each, own, steps) for each, own in zip(operands, signs, strict=True)]
    if step.name == "addcmul":
        return [_product(operands[0], sign, steps), _of_factors(operands[1:], sign, steps)]
    raise Mismatch


def _product(at: At, sign: int, steps: set[Step]) -> _Product:
    at, sign = _moved(at, sign, steps)
    written = at.written
    if not written or written.step.name != "mul" or len(written.step.operands) != 2:
        raise Mismatch
    steps.add(written.step)
    return _of_factors([written.operand(each) for each in written.step.operands], sign, steps)


def _of_factors(operands: list[At], sign: int, steps: set[Step]) -> _Product:
    factors = []
    for each in operands:
        own: set[Step] = set()
        factor, sign = _moved(each, sign, own)
        factors.append(factor)
        # A table is prepared once for all heads and layers, and so is no part of the pattern.
        if each.view.value.distinct >= max(other.view.value.distinct for other in operands):
            steps |= own
    return _Product(sign, (factors[0], factors[1]))


def _paired(
    probe: Probe,
    results: tuple[At, At],
    first: list[_Product],
    second: list[_Product],
    is_interleaved: bool,
) -> _Turn:
    """Finds the two elements that both halves have, each with a factor of its own."""
    turns = []
    for (a, b), (c, d) in itertools.product(*map(itertools.permutations, (first, second))):
        for (x0, cos0), (x1, sin0), (y1, cos1), (y0, sin1) in itertools.product(
            *(itertools.permutations(each.factors) for each in (a, b, c, d))
        ):
            if are_same(x0, y0) and are_same(x1, y1) and _are_halves(probe, x0, x1):
                is_usual = (a.sign, b.sign, c.sign, d.sign) == (1, -1, 1, 1)
                tables = (cos0, cos1), (sin0, sin1)
                turns.append(_Turn(probe, results, (x0, x1), *tables, is_interleaved, is_usual))
    if not turns:
        raise Mismatch
    return max(turns, key=lambda each: each.has_usual_signs)


def _are_halves(probe: Probe, x0: At, x1: At) -> bool:
    apart = (x1.offsets - x0.offsets).unique()
    moves = (probe.varies(x0.offsets, axis) for axis, size in enumerate(probe.sizes) if size > 1)
    return x0.view.state == x1.view.state and len(apart) == 1 and int(apart) > 0 and all(moves)


def _complex_turn(graph: Graph, step: Step) -> _Turn:
    """Reads a product of a table of complex numbers and a real tensor that is viewed as such."""
    result = step.writes[0]
    is_real = [not graph.bases[e.buffer][0].dtype.is_complex for e in step.operands]
    if sorted(is_real) != [False, True] or not result.shape:
        raise Mismatch
    x, table = (step.operands[is_real.index(each)] for each in (True, False))
    if x.shape != result.shape or not table.dtype.is_complex or any(table.value.lazily):
        raise Mismatch
    shape = (*result.shape[:-1], 2 * result.shape[-1])
    probe, results = _halves(_as_real(result), shape, is_interleaved=True)
    x0, x1 = (uncopied(each, False) for each in _halves(_as_real(x), shape, True)[1])
    angles = At(table, ravel(probe.coordinates, table.shape, x0.flat))
    tables = (angles, angles), (angles, angles)
    return _Turn(probe, results, (x0, x1), *tables, is_interleaved=True, is_complex=True)


def _as_real(view: View) -> View:
    value = view.value
    strides = (*(2 * each for each in value.strides), 1)
    dtype, shape = value.dtype.to_real(), (*value.shape, 2)
    return view.seen_as(Value(value.buffer, dtype, shape, strides, 2 * value.offset))


class _Rotary(Operation):
    def __init__(self, graph: Graph, turn: _Turn, steps: set[Step]) -> None:
        super().__init__("rotary", "rotary", steps, (), ())
        self._graph, self._turn = graph, turn

    def located(self, block: Block) -> list[Any]:
        turn = self._turn
        if not (turn.has_usual_signs and self._are_equal(*turn.cos) and self._are_equal(*turn.sin)):
            raise Unserved("the two halves of its rotary embedding have different tables")
        x0, x1, cos, sin = (
            block.locate(turn.probe, each) for each in (*turn.x, turn.cos[0], turn.sin[0])
        )
        if x0.text != x1.text or x0.layout.axes != x1.layout.axes:
            raise Unserved(f"{turn.x[0].view.description} is laid out irregularly")
        parts = (".real", ".imag") if turn.is_complex else ("", "")
        tables = [self._table(each, part) for each, part in zip((cos, sin), parts, strict=True)]
        return [x0.along(self._whole(x0.layout, x1.layout)), *tables, turn.is_interleaved]

    def destinations(self) -> list[tuple[View, Layout]]:
        first, second = (offsets_of(self._turn.probe, each) for each in self._turn.results)
        return [(self._turn.results[0].view, self._whole(first, second))]

    def _are_equal(self, one: At, other: At) -> bool:
        """Returns whether they are the same elements, or tables that hold the same values."""
        if are_same(one, other):
            return True
        with contextlib.suppress(Unknown):
            values = [evaluate(self._graph, e.view).flatten()[e.flat] for e in (one, other)]
            return one.view.constant and other.view.constant and torch.equal(*values)
        return False

    def _groups(self) -> tuple[list[int], list[int], list[int]]:
        """Sorts the leading axes into the batch, the positions and the heads."""
        turn, probe = self._turn, self._turn.probe
        strides = offsets_of(probe, turn.x[0])
        leading = sorted(range(len(probe.sizes) - 1), key=lambda axis: -strides.along(axis, 1))
        tables = turn.cos[0].offsets, turn.sin[0].offsets
        positions = [e for e in leading if any(probe.varies(table, e) for table in tables)]
        start = leading.index(positions[0]) if positions else 0
        return leading[:start], positions, [e for e in leading[start:] if e not in positions]

    def _whole(self, first: Layout, second: Layout) -> Layout:
        """Joins the layouts of two halves, with the axes batch, positions, heads and width."""
        half, pairs = ((2, second.offset - first.offset),), first.axes[-1]
        width = pairs + half if self._turn.is_interleaved else half + pairs
        return Layout(first.offset, (*first.joined(*self._groups()).axes, width))

    def _table(self, table: Located, part: str) -> Located:
        layout = table.layout.joined(self._groups()[1], [len(table.layout.axes) - 1])
        text, dtype = table.text + part, table.dtype.to_real()
        return dataclasses.replace(table, text=text, dtype=dtype, layout=layout)
