"""Reads how attention's weights come from its scores, however the softmax is written.

Every spelling is exp(score) times something that is the same along a row. That, and each statistic
of a row, is a formula of the row's log-sum-exp. A row's maximum only keeps the exponentials in
range, so the log-sum-exp stands in for it too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from harness.engine.graph.layouts import Layout, Probe, ravel
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import aten
from harness.engine.graph.patterns.attention.formulas import Formula, Variable, call, formula_of
from harness.engine.graph.patterns.attention.scores import carriers, comes_from
from harness.engine.graph.sparsity import is_zero
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, Written, copied_operand, uncopied

KEYS = 2  # the axis of a Probe, after the batch and the rows
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
_EXPONENTIALS = (*_SOFTMAXES, "exp")
_LSE = Variable.LSE


@dataclass(frozen=True)
class Statistic:
    view: View
    formula: Formula
    layout: Layout  # of its elements, along the batch and the rows


@dataclass
class Weights:
    scores: At
    # Each row of a plain softmax is multiplied by all of these.
    factors: list[Formula] = field(default_factory=list)
    statistics: dict[Step, Statistic] = field(default_factory=dict)
    zeroed: list[Formula] = field(default_factory=list)  # true where a weight is set to zero
    zeroed_rows: list[Formula] = field(default_factory=list)  # the same, for whole rows
    steps: list[Step] = field(default_factory=list)
    obstacle: str = ""


def could_be_weights(view: View) -> bool:
    """A quick test, which follows no element."""
    step = view.source
    while step and step.name not in _EXPONENTIALS:
        step = next((e.source for e in carriers(step) if comes_from(e, _EXPONENTIALS)), None)
    if step is None:
        return False
    scores = step.args[0]
    if scores.source and scores.source.name == "_log_softmax":
        scores = scores.source.args[0]
    return comes_from(scores, None)


def with_statistics(graph: Graph, probe: Probe, at: At, found: Iterable[Statistic]) -> Formula:
    by_step = {each.view.source: each for each in found}

    def known(written: Written) -> Formula | None:
        statistic = by_step.get(written.step)
        if statistic and not (statistic.layout.at(probe.coordinates) == written.flat).all():
            raise Mismatch("a row is normalised by another row's sum")
        return statistic.formula if statistic else None

    return formula_of(graph, probe, at, known)


class WeightsReader:
    def __init__(self, graph: Graph, probe: Probe) -> None:
        self._graph, self._probe = graph, probe

    def read(self, at: At) -> Weights | None:
        """None unless they are exponentials along the keys."""
        steps, changes = [], []
        while (written := at.written) and written.step.name not in _EXPONENTIALS:
            steps.append(written.step)
            source = next(e for e in carriers(written.step) if comes_from(e, _EXPONENTIALS))
            changes.append((written, source))
            if written.step.name == "cat":
                return None
            at = written.operand(source)
        if written is None or not self._read_exponential(written):
            return None
        self.weights.steps += steps
        for change, source in changes:
            self._read_change(change, source)
        return self.weights

    def _read_exponential(self, written: Written) -> bool:
        steps, at = [written.step], uncopied(written.operand(written.step.args[0]))
        if written.step.name == "exp" and at.written and at.written.step.name == "_log_softmax":
            written = at.written
            steps, at = [*steps, written.step], uncopied(written.operand(written.step.args[0]))
        is_normal = written.step.name in _SOFTMAXES
        if is_normal and not self._is_along_keys(written.coordinates, written.step.args[1]):
            return False
        shift = None
        if (
            (made := at.written)
            and made.step.name == "sub"
            and self._is_row(made, made.step.args[1])
        ):
            steps.append(made.step)
            at, shift = uncopied(made.operand(made.step.args[0])), made.operand(made.step.args[1])
        self.weights = weights = Weights(at, steps=steps)
        keys = self._probe.sizes[KEYS]
        if is_normal and written.result.shape[written.step.args[1]] != keys:
            return self._read_sink(at)
        self._find_statistics(at, None, is_exponential=False)
        if not is_normal:
            weights.factors.append(self._row_sum(self.row_formula(shift) if shift else None))
        return True

    def _read_sink(self, at: At) -> bool:
        """A logit that joins each row for the softmax, and has no value to weigh."""
        made = at.written
        if not (made and made.step.name == "cat" and len(made.step.args[0]) == 2):
            return False
        dim = made.step.argument(1, "dim", 0)
        sink, scores = sorted(made.step.args[0], key=lambda view: view.shape[dim])
        coordinates = list(made.coordinates)
        coordinates[dim] = coordinates[dim] - (1 if made.step.args[0][0] is sink else 0)
        if sink.shape[dim] != 1 or not self._is_along_keys(coordinates, dim):
            return False
        if coordinates[dim][0]:
            return False
        self.weights.scores = At(scores, ravel(coordinates, scores.shape, made.like))
        lead = call(aten.sub, _LSE, self.row_formula(made.operand(sink)))
        self.weights.factors.append(call(aten.sigmoid, lead))
        return True

    def _read_change(self, written: Written, source: View) -> None:
        step, weights = written.step, self.weights
        if copied_operand(step, narrows=True) or step.name == "nan_to_num":
            return
        if factor := self.row_factor(written, source):
            weights.factors.append(factor)
        elif step.name == "masked_fill" and step.args[2] == 0:
            self._add_zeroed(written, step.args[1], is_inverted=False)
        elif step.name == "where" and (is_zero(step.args[1]) or is_zero(step.args[2])):
            self._add_zeroed(written, step.args[0], is_inverted=step.args[1] is source)
        else:
            weights.obstacle = f"its weights go through {step.name} after the softmax"

    def _add_zeroed(self, written: Written, mask: View, is_inverted: bool) -> None:
        formula = self.row_formula(written.operand(mask))
        zeroed = self.weights.zeroed_rows if self._is_row(written, mask) else self.weights.zeroed
        zeroed.append(call(aten.bitwise_not, formula) if is_inverted else formula)

    def row_factor(self, written: Written, source: View) -> Formula | None:
        """What the step multiplies `source` by, if that is the same along each row."""
        step = written.step
        if step.name not in ("mul", "div") or step.kwargs:
            return None
        other = step.args[1] if step.args[0] is source else step.args[0]
        if step.name == "div" and step.args[0] is not source:
            return None
        if isinstance(other, View):
            if not self._is_row(written, other):
                return None
            other = self.row_formula(written.operand(other))
        return call(aten.mul, other, 1) if step.name == "mul" else call(aten.reciprocal, other)

    def row_formula(self, at: At) -> Formula:
        return with_statistics(self._graph, self._probe, at, self.weights.statistics.values())

    def _find_statistics(self, at: At, shift: Formula | None, is_exponential: bool) -> None:
        """Among the readers of the scores less `shift`, or of the exponentials of those."""
        for step in self._graph.readers_of(at.view):
            source = step.args[0]
            coordinates = at.within(source.value) if isinstance(source, View) else None
            if coordinates is None:
                continue
            written = Written(step, step.writes[0], coordinates, at.flat)
            if step.name in ("amax", "max", "logsumexp", "sum"):
                if is_exponential == (step.name == "sum"):
                    self._add_statistic(written, shift)
            elif copied_operand(step, narrows=True):
                self._find_statistics(written.at, shift, is_exponential)
            elif step.name == "exp" and not is_exponential:
                self._find_statistics(written.at, shift, True)
            elif step.name == "sub" and not is_exponential and shift is None:
                if not self._is_row(written, step.args[1]):
                    continue
                by = self.row_formula(written.operand(step.args[1]))
                self._find_statistics(written.at, by, False)

    def _add_statistic(self, written: Written, shift: Formula | None) -> None:
        step = written.step
        dims = step.argument(1, "dim")
        dims = [dims] if isinstance(dims, int) else dims
        if not isinstance(dims, list | tuple) or len(dims) != 1:
            return
        if not self._is_along_keys(written.coordinates, dims[0]):
            return
        shape = list(step.args[0].shape)
        shape[dims[0]] = 1
        layout = self._probe.fit(ravel(written.coordinates, shape, written.like))
        formula: Formula = _LSE if shift is None else call(aten.sub, _LSE, shift)
        if layout:
            formula = self._row_sum(shift) if step.name == "sum" else formula
            self.weights.statistics[step] = Statistic(written.result, formula, layout)
            self.weights.steps.append(step)

    @staticmethod
    def _row_sum(shift: Formula | None) -> Formula:
        return call(aten.exp, _LSE if shift is None else call(aten.sub, _LSE, shift))

    def _is_row(self, written: Written, operand: object) -> bool:
        if not isinstance(operand, View):
            return False
        return not self._probe.varies(written.operand(operand).offsets, KEYS)

    def _is_along_keys(self, coordinates: list[torch.Tensor], dim: int) -> bool:
        varying = [self._probe.varies(each, KEYS) for each in coordinates]
        return varying[dim] and sum(varying) == 1
