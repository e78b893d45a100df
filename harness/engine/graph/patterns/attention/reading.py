"""Recognises attention, written out in any way or as a library call, anywhere in a graph."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.engine.graph.layouts import Layout, Probe, ravel, unravel
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import aten
from harness.engine.graph.patterns.attention.formulas import Formula, Position, call, formula_of
from harness.engine.graph.patterns.attention.scores import Scores, Term, read_scores
from harness.engine.graph.patterns.attention.visibility import Visibility, settle_masks
from harness.engine.graph.patterns.attention.weights import (
    KEYS,
    Statistic,
    Weights,
    WeightsReader,
    could_be_weights,
)
from harness.engine.graph.products import Factors, factors_of
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, copied_operand, onward

# Reading one takes milliseconds, and a loop over tokens can have a hundred thousand.
MOST_READ = 2048
WIDTH = 3  # the axis of an Operand's Probe


@dataclass(frozen=True)
class Operand:
    """Queries, keys or values. The Probe's axes are the batch, the rows, the keys and the width."""

    probe: Probe
    at: At
    factor: float = 1

    @property
    def width(self) -> int:
        return self.probe.sizes[-1]


@dataclass(eq=False)
class Attention:
    graph: Graph
    products: list[Step]  # the last one weighs the values
    sizes: tuple[int, int, int]  # batch, rows, keys
    obstacle: str = ""  # why it is not understood. Then the rest may be empty
    queries: list[Operand] = field(default_factory=list)  # one for each term
    keys: list[Operand] = field(default_factory=list)
    values: Operand | None = None
    result: Operand | None = None
    scores_as_written: Scores = field(default_factory=Scores)
    row_factors: list[Formula] = field(default_factory=list)
    statistics: list[Statistic] = field(default_factory=list)
    zeroed: list[Formula] = field(default_factory=list)
    zeroed_rows: list[Formula] = field(default_factory=list)
    softmax_steps: list[Step] = field(default_factory=list)

    @functools.cached_property
    def _settled(self) -> tuple[Scores, Visibility]:
        return settle_masks(self.graph, self.sizes, self.scores_as_written)

    @property
    def scores(self) -> Scores:
        """Its scores, with the masks that are written as biases among the masks."""
        return self._settled[0]

    @property
    def visibility(self) -> Visibility:
        return self._settled[1]

    @property
    def live_rows(self) -> list[Formula]:
        """Masks that are true for the rows whose weights are not zeroed after the softmax."""
        return [call(aten.bitwise_not, each) for each in self.zeroed_rows]

    @functools.cached_property
    def needed(self) -> Visibility:
        """What is visible to the rows whose weights are kept."""
        if not self.zeroed_rows or self.used_statistics:
            return self.visibility
        scores = dataclasses.replace(self.scores, masks=[*self.scores.masks, *self.live_rows])
        return settle_masks(self.graph, self.sizes, scores)[1]

    @property
    def used_statistics(self) -> list[Statistic]:
        """Those that more than the softmax itself reads."""
        graph, own = self.graph, set(self.softmax_steps)
        return [
            each
            for each in self.statistics
            if graph.returns(each.view)
            or any(e not in own and not e.is_backward for e in graph.readers_of(each.view))
        ]

    @property
    def steps(self) -> list[Step]:
        """Its products, and what is done to its scores and weights."""
        between = (*self.scores_as_written.steps, *self.softmax_steps)
        first = min(step.index for step in self.products)
        return [*self.products, *(step for step in between if step.index > first)]


def find_attention(graph: Graph, steps: list[Step]) -> list[Attention]:
    every: list[Attention] = []
    for step in steps:
        if step.name == "attention" and step.matrix_flops:
            query, key = step.args[:2]
            sizes = math.prod(step.writes[0].shape[:-2]), query.shape[-2], key.shape[-2]
            every.append(Attention(graph, [step], sizes))
            _read(every, _read_call)
        elif (factors := factors_of(step)) and not factors.addend:
            for is_left, weights in ((True, factors.left), (False, factors.right)):
                if could_be_weights(weights):
                    rows = factors.m if is_left else factors.n
                    every.append(Attention(graph, [step], (factors.batch, rows, factors.k)))
                    _read(every, functools.partial(_read_written_out, factors, is_left))
                    break
    return every


def _read(every: list[Attention], read: Callable[[Attention], bool]) -> None:
    try:
        if len(every) > MOST_READ:
            raise Mismatch(f"it is in more than {MOST_READ:,} parts")
        if not read(every[-1]):
            every.pop()
    except Mismatch as why:
        every[-1].obstacle = str(why)


def _read_written_out(second: Factors, is_left: bool, attention: Attention) -> bool:
    graph, probe = attention.graph, Probe(*attention.sizes)
    g, row, key = probe.coordinates
    reader = WeightsReader(graph, probe)
    weights = reader.read(second.left_at(g, row, key) if is_left else second.right_at(g, key, row))
    if weights is None:
        return False
    attention.scores_as_written = read_scores(graph, probe, weights.scores)
    if not all(_add_term(attention, term) for term in attention.scores_as_written.terms):
        return False
    attention.products[:0] = [term.factors.step for term in attention.scores_as_written.terms]

    wide = Probe(*attention.sizes, second.n if is_left else second.m)
    g, row, key, d = wide.coordinates
    if is_left:
        values, result = second.right_at(g, key, d), second.result_at(g, row, d)
    else:
        values, result = second.left_at(g, d, key), second.result_at(g, d, row)
    attention.values = Operand(wide, values)
    attention.result = Operand(wide, _after_division(graph, reader, weights, probe, wide, result))
    attention.row_factors, attention.zeroed = weights.factors, weights.zeroed
    attention.zeroed_rows = weights.zeroed_rows
    attention.statistics, attention.softmax_steps = list(weights.statistics.values()), weights.steps
    attention.obstacle = weights.obstacle
    return True


def _add_term(attention: Attention, term: Term) -> bool:
    first, flat = term.factors, term.written.flat
    probe = Probe(*attention.sizes, first.k)
    g, m, n = (probe.widened(each) for each in unravel(flat, (first.batch, first.m, first.n)))
    d = probe.coordinates[-1]
    query, key = first.left_at(g, m, d), first.right_at(g, d, n)
    if probe.varies(query.flat, KEYS):
        query, key = key, query
    attention.queries.append(Operand(probe, query, term.factor))
    attention.keys.append(Operand(probe, key))
    return not probe.varies(query.flat, KEYS)


def _after_division(
    graph: Graph, reader: WeightsReader, weights: Weights, narrow: Probe, wide: Probe, result: At
) -> At:
    """Takes in a division by each row's sum that is done after the second product."""
    at = result
    while weights.factors and (written := onward(at, graph.sole_reader(at.view))):
        step = written.step
        source = next(view for view in step.reads if view.buffer is at.view.buffer)
        at = written.at
        if copied_operand(step, narrows=True):
            continue
        others = [written.operand(each) for each in step.reads if each is not source]
        if any(wide.varies(each.offsets, WIDTH) for each in others):
            break
        count = len(narrow.coordinates[0])
        coordinates = [each[:count] for each in written.coordinates]
        rows = dataclasses.replace(written, coordinates=coordinates, like=at.flat[:count])
        if factor := reader.row_factor(rows, source):
            weights.factors.append(factor)
            weights.steps.append(step)
            return at
        break
    return result


def _read_call(attention: Attention) -> bool:
    [step] = attention.products
    query, key, value, mask, dropout, is_causal = step.args
    batch_shape, graph = step.writes[0].shape[:-2], attention.graph

    def at(view: View, probe: Probe, *last: Tensor) -> At:
        batch = unravel(probe.coordinates[0], batch_shape)
        if view is not mask and step.kwargs.get("enable_gqa"):
            batch[-1] = batch[-1] // (batch_shape[-1] // view.shape[-3])
        return At(view, ravel([*batch, *last], view.shape, last[0]))

    def operand(view: View, axis: int, factor: float = 1) -> Operand:
        probe = Probe(*attention.sizes, view.shape[-1])
        return Operand(
            probe, at(view, probe, probe.coordinates[axis], probe.coordinates[WIDTH]), factor
        )

    scale = step.kwargs.get("scale")
    attention.queries = [operand(query, 1, query.shape[-1] ** -0.5 if scale is None else scale)]
    attention.keys, attention.values = [operand(key, KEYS)], operand(value, KEYS)
    attention.result = operand(step.writes[0], 1)
    probe = Probe(*attention.sizes)
    if is_causal:
        row, column = (Position(_own_axis(probe, axis)) for axis in (1, KEYS))
        attention.scores_as_written.masks.append(call(aten.ge, row, column))
    if mask is not None:
        formula = formula_of(graph, probe, at(mask, probe, *probe.coordinates[1:]))
        scores = attention.scores_as_written
        (scores.masks if mask.dtype == torch.bool else scores.biases).append(formula)
    if dropout:
        attention.obstacle = "it has dropout"
    return True


def _own_axis(probe: Probe, axis: int) -> Layout:
    layout = probe.fit(probe.coordinates[axis])
    assert layout
    return layout
