"""Cross-entropy with class indices as targets, with or without the linear layer before it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.layouts import Probe, unravel
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns._operation import Elements, Operation
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.patterns._rows import (
    COLUMNS,
    OF_SOFTMAXES,
    ROWS,
    Derived,
    Row,
    Rule,
    agree,
    find_on_rows,
)
from harness.engine.graph.patterns.product import products_among
from harness.engine.graph.products import factors_of
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, copied_operand

ORDER = 40  # before the softmax within it
_REDUCTIONS = ("none", "mean", "sum")  # as torch numbers them
_IGNORED = -100  # the target that the libraries leave out
_SUM = 2  # the axis of the linear layer's inputs
_PICKS = ("nll_loss_forward", "nll_loss2d_forward", "gather", "index")


def find(graph: Graph, steps: list[Step]) -> Iterator[Pattern]:
    def read(probe: Probe, x: At, anchor: Step, free: set[Step]) -> Pattern | None:
        picks = _Picks()
        rules: dict[str, Rule] = dict.fromkeys(_PICKS, picks.rule)
        row = Row(graph, probe, x, free, rules=rules)
        loss = row.longest(anchor, functools.partial(_loss, row, picks))
        return loss and _with_linear(row, loss, free)

    has_picks = any(step.name in _PICKS for step in steps)
    has_logarithm = any("log" in step.name for step in steps)
    return find_on_rows(graph, steps, OF_SOFTMAXES if has_picks and has_logarithm else (), read)


@dataclass
class _Picks:
    """Follows the steps that take each row's target. The first sample stands for that."""

    targets: At | None = None
    reduction: str = "none"
    ignored: int = _IGNORED

    def rule(self, row: Row, step: Step, source: Derived, at: list[Tensor]) -> list[Derived]:
        if source.is_statistic or self.targets is not None:
            raise Mismatch
        like, sign = source.at.flat, 1
        if step.name == "gather":
            dim, targets = step.args[1] % len(at), step.args[2]
        elif step.name == "index":
            dim, targets = _classes_of(row, step, at)
        else:
            dim, targets, sign = 1 % len(at), step.args[1], -1
            if step.args[2] is not None:
                raise Mismatch
        row.require_whole_rows(step.args[0], at, [dim])
        if targets.elements != row.probe.sizes[ROWS]:
            raise Mismatch
        self.targets = row.statistic_at(targets, at, [dim])
        if sign < 0:
            self.reduction, self.ignored = _REDUCTIONS[step.args[3]], step.args[4]
        result = step.writes[0]
        flat = self.targets.flat if result.shape else torch.zeros_like(like)
        return [Derived(At(result, flat), sign * source.values[:, :1], source.steps | {step})]


def _classes_of(row: Row, step: Step, at: list[Tensor]) -> tuple[int, View]:
    """Returns the dimension and the indices of the classes, in `x[arange(len(x)), targets]`."""
    *counted, targets = step.args[1]
    if len(counted) != 1 or len(at) != 2 or not (counted[0] and targets):
        raise Mismatch
    maker = counted[0].source
    rows = step.args[0].shape[0]
    is_all = maker and maker.name == "arange" and maker.args in ((rows,), (0, rows))
    if not is_all or counted[0].shape != targets.shape or counted[0].value.strides != (1,):
        raise Mismatch
    return 1, targets


def _loss(row: Row, picks: _Picks, result: Derived) -> Operation | None:
    if picks.targets is None or not agree(result.values, -row.log_softmax(row.x.values)[:, :1]):
        return None
    steps, at, reduction = set(result.steps), result.at, picks.reduction
    if reduction == "none" and (total := _total_of(row, at)):
        steps.add(total)
        at, reduction = At(total.writes[0], torch.zeros_like(at.flat)), total.name
    if (at.view.elements == 1) != (reduction != "none" or row.probe.sizes[ROWS] == 1):
        return None
    is_usual = picks.ignored == _IGNORED and picks.targets.view.dtype == torch.int64
    return Operation(
        "cross_entropy",
        f"cross_entropy({reduction})",
        steps,
        [row.elements(row.x.at), row.elements(picks.targets, ROWS), reduction],
        [Elements(row.probe, at, (ROWS,) if reduction == "none" else ())],
        torch_call="F.cross_entropy({0}, {1}, reduction={2})",
        obstacle="" if is_usual else f"its targets are not int64, with {_IGNORED} left out",
    )


def _total_of(row: Row, losses: At) -> Step | None:
    """Returns the step that takes the mean or the sum of all the losses, if only that uses them."""
    step = row.graph.sole_reader(losses.view)
    if step is None or step.name not in _REDUCTIONS or step.writes[0].elements != 1:
        return None
    is_all = step.args[0].elements == step.args[0].value.distinct == row.probe.sizes[ROWS]
    return step if is_all else None


def _with_linear(row: Row, loss: Operation, free: set[Step]) -> Operation:
    """Returns the loss together with the product that makes its logits, if only it needs them."""
    steps, at = list(loss.steps), row.x.at
    while (written := at.written) and (source := copied_operand(written.step, narrows=True)):
        steps.append(written.step)
        at = written.operand(source)
    factors = factors_of(written.step) if written and written.step in free else None
    if not (written and factors) or factors.addend or factors.step.kwargs:
        return loss
    logits = [
        factors.step,
        *(e for e in steps if e.writes[0].elements == math.prod(row.probe.sizes)),
    ]
    readers = {each for step in logits for each in row.graph.readers_of(step.writes[0])}
    is_needed = any(row.graph.returns(step.writes[0]) for step in logits)
    if is_needed or any(each not in steps and not each.is_backward for each in readers):
        return loss
    probe = Probe(*row.probe.sizes, factors.k, sparse=True)
    g, m, n = map(probe.widened, unravel(written.flat, (factors.batch, factors.m, factors.n)))
    x, weight = (
        factors.left_at(g, m, probe.coordinates[_SUM]),
        factors.right_at(g, probe.coordinates[_SUM], n),
    )
    if probe.varies(x.flat, COLUMNS):
        x, weight = weight, x
    if probe.varies(x.offsets, COLUMNS) or probe.varies(weight.offsets, ROWS):
        return loss
    return Operation(
        "linear_cross_entropy",
        f"linear_{loss.name}",
        [factors.step, *steps],
        [
            Elements(probe, x, (ROWS, _SUM)),
            Elements(probe, weight, (COLUMNS, _SUM)),
            *loss.operands[1:],
        ],
        loss.results,
        parts=[*products_among([factors.step]), loss],
        obstacle=loss.obstacle,
    )
