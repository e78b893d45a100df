"""Reads what happens to attention's scores between their product and the softmax."""

import contextlib
from dataclasses import dataclass, field

from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.layouts import Probe
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import aten
from harness.engine.graph.patterns.attention.formulas import Formula, Variable, call, formula_of
from harness.engine.graph.products import Factors, factors_of
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, Written, copied_operand

# A score at or below this has no weight after a softmax.
HIDDEN = -1e4
_LONGEST_CHAIN = 40


@dataclass
class Term:
    """One product of queries and keys. Latent attention adds two."""

    factors: Factors
    written: Written
    factor: float


@dataclass
class Scores:
    """The sum of the terms, or else `changed`, plus the biases, wherever all masks are true."""

    terms: list[Term] = field(default_factory=list)
    changed: Formula | None = None  # of SCORE, where that is not merely scaled
    biases: list[Formula] = field(default_factory=list)
    masks: list[Formula] = field(default_factory=list)
    fill: float = -float("inf")  # what a hidden score becomes
    steps: list[Step] = field(default_factory=list)


def carriers(step: Step) -> list[View]:
    """The operands that are as large as its result, and so could hold a score for each element."""
    if step.name == "cat":
        return [max(step.args[0], key=lambda view: view.elements)]
    if not step.elementwise and step.name not in ("tril", "triu", "native_dropout"):
        return []
    return [view for view in step.reads if view.value.distinct == step.writes[0].elements]


def comes_from(view: object, names: tuple[str, ...] | None, depth: int = _LONGEST_CHAIN) -> bool:
    """Whether it is made, element by element, from one of these steps. None stands for products."""
    step = view.source if isinstance(view, View) and view.dtype.is_floating_point else None
    if step is None or not depth:
        return False
    if factors_of(step) if names is None else step.name in names:
        return True
    return any(comes_from(each, names, depth - 1) for each in carriers(step))


def read_scores(graph: Graph, probe: Probe, at: At) -> Scores:
    reader = _Reader(graph, probe)
    reader.read(at, 1.0)
    if reader.scores.changed is not None and len(reader.scores.terms) > 1:
        raise Mismatch("several products are changed before they are added")
    return reader.scores


class _Reader:
    def __init__(self, graph: Graph, probe: Probe) -> None:
        self._graph, self._probe = graph, probe
        self.scores = Scores()

    def read(self, at: At, factor: float) -> None:
        """What it holds, times `factor`, is added to the scores."""
        written = at.written
        if written is None:
            raise Mismatch("its scores are written in parts")
        step, scores = written.step, self.scores
        if factors := factors_of(step):
            scores.terms.append(Term(factors, written, factor * step.kwargs.get("alpha", 1)))
            self._add(written, factors.addend, factor * step.kwargs.get("beta", 1))
            return
        scores.steps.append(step)
        holding = [each for each in carriers(step) if comes_from(each, None)]
        if source := copied_operand(step, narrows=True):
            self.read(written.operand(source), factor)
        elif (scaled := self._scaled(written, holding)) and scaled[1] > 0:
            self.read(written.operand(scaled[0]), factor * scaled[1])
        elif step.name == "add" or (step.name == "sub" and step.args[1] not in holding):
            weight = step.kwargs.get("alpha", 1) * (-1 if step.name == "sub" else 1)
            for operand, by in zip(step.args, (factor, factor * weight), strict=False):
                if operand in holding:
                    self.read(written.operand(operand), by)
                else:
                    self._add(written, operand, by)
        elif not self._read_mask(written, holding, factor):
            changed = formula_of(self._graph, self._probe, at, self._as_score)
            scores.changed = changed if factor == 1 else call(aten.mul, changed, factor)

    def _formula(self, written: Written, operand: object) -> Formula:
        if isinstance(operand, View):
            return formula_of(self._graph, self._probe, written.operand(operand))
        assert isinstance(operand, int | float)
        return operand

    def _scaled(self, written: Written, holding: list[View]) -> tuple[View, float] | None:
        """Also by a constant that is a tensor, such as torch.tensor(64).sqrt()."""
        step = written.step
        if step.name not in ("mul", "div") or len(holding) != 1 or step.kwargs:
            return None
        is_first = step.args[0] is holding[0]
        number = self._number(written, step.args[1] if is_first else step.args[0])
        if not number or (step.name == "div" and not is_first):
            return None
        return holding[0], number if step.name == "mul" else 1 / number

    def _add(self, written: Written, operand: object, factor: float) -> None:
        if operand is not None:
            bias = self._formula(written, operand)
            self.scores.biases.append(bias if factor == 1 else call(aten.mul, bias, factor))

    def _read_mask(self, written: Written, holding: list[View], factor: float) -> bool:
        step = written.step
        if step.name not in ("masked_fill", "where") or len(holding) != 1:
            return False
        if step.name == "masked_fill":
            condition, if_true, if_false = step.args[1], step.args[2], step.args[0]
        else:
            condition, if_true, if_false = step.args
        keeps_if_true = if_true is holding[0]
        fill = self._number(written, if_false if keeps_if_true else if_true)
        if fill is None or fill > HIDDEN:
            return False
        mask = self._formula(written, condition)
        self.scores.masks.append(mask if keeps_if_true else call(aten.bitwise_not, mask))
        self.scores.fill = fill
        self.read(written.operand(holding[0]), factor)
        return True

    def _number(self, written: Written, operand: object) -> float | None:
        formula = self._formula(written, operand)
        if isinstance(formula, int | float):
            return formula
        if isinstance(operand, View) and operand.constant and operand.value.distinct == 1:
            with contextlib.suppress(Unknown):
                return float(evaluate(self._graph, operand).flatten()[0])
        return None

    def _as_score(self, written: Written) -> Formula | None:
        step = written.step
        factors = factors_of(step)
        if factors is None:
            self.scores.steps.append(step)
            return None
        if factors.addend:
            raise Mismatch("a product with a bias is changed before the softmax")
        if all(term.factors.step is not step for term in self.scores.terms):
            self.scores.terms.append(Term(factors, written, step.kwargs.get("alpha", 1)))
        return Variable.SCORE
