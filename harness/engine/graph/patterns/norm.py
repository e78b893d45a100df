"""RMS and layer norm, with or without a residual that is added first."""

import functools
import itertools
from collections.abc import Iterator

from harness.engine.graph.layouts import Probe
from harness.engine.graph.patterns._operation import Operation
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.patterns._rows import (
    COLUMNS,
    OF_NORMS,
    Derived,
    Other,
    Row,
    agree,
    find_on_rows,
    normalised,
)
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, copied_operand

_CALLS = {
    "rms_norm": "F.rms_norm({0}, [LENGTH], {1}, {2})",
    "layer_norm": "F.layer_norm({0}, [LENGTH], {1}, {2}, {3})",
}
_NO_EPS = 1e-17  # a fitted epsilon under this is rounding


def find(graph: Graph, steps: list[Step]) -> Iterator[Pattern]:
    def read(probe: Probe, x: At, anchor: Step, free: set[Step]) -> Pattern | None:
        row = Row(graph, probe, x, free, others=2)
        norm = row.longest(anchor, functools.partial(_norm, row))
        return norm and _with_residual(row, norm, free)

    return find_on_rows(graph, steps, OF_NORMS if any(map(_takes_root, steps)) else (), read)


def _takes_root(step: Step) -> bool:
    is_power = step.name == "pow" and step.args[1] in (0.5, -0.5)
    return is_power or any(word in step.name for word in ("sqrt", "norm", "std"))


def _norm(row: Row, result: Derived) -> Operation | None:
    roles: list[Other | None] = [*result.others, *[None] * (2 - len(result.others))]
    for centred, (weight, bias) in itertools.product((False, True), itertools.permutations(roles)):
        if result.is_statistic or (bias and not centred):
            continue
        values = (result.values - (bias.values if bias else 0)) / (weight.values if weight else 1)
        x = row.x.values
        small = x[0] - x[0].mean() if centred else x[0]
        fitted = small.square().mean() * (1 / values[0].square().mean() - 1)
        eps = float(f"{fitted:.6g}") if fitted > _NO_EPS else 0.0
        if agree(values, normalised(x, eps, centred)):
            kind = "layer_norm" if centred else "rms_norm"
            affine = [e and row.elements(e.at, COLUMNS) for e in (weight, bias)[: 1 + centred]]
            return Operation(
                kind,
                f"{kind}(eps={eps:g})",
                result.steps,
                [row.elements(row.x.at), *affine, eps],
                [row.elements(result.at)],
                torch_call=_CALLS[kind].replace("LENGTH", str(row.length)),
                region="norm",
            )
    return None


def _with_residual(row: Row, norm: Operation, free: set[Step]) -> Operation:
    """Returns the norm together with the sum of two whole tensors that it is taken of, if any."""
    steps, at = [], row.x.at
    while (written := at.written) and (source := copied_operand(written.step, narrows=True)):
        steps.append(written.step)
        at = written.operand(source)
    if not written or written.step not in free or written.step.name != "add":
        return norm
    add, size = written.step, row.x.at.view.buffer.bytes // row.x.at.view.dtype.itemsize
    are_whole = all(isinstance(e, View) and e.value.distinct == size for e in add.args)
    if not are_whole or add.kwargs or size != norm.results[0].at.view.elements:
        return norm
    addends = [row.elements(written.operand(each)) for each in add.args]
    return Operation(
        f"add_{norm.kind}",
        f"add_{norm.name}",
        [add, *steps, *norm.steps],
        [*addends, *norm.operands[1:]],
        [*norm.results, row.elements(row.x.at)],
        region="add_norm",
        parts=[norm],
    )
