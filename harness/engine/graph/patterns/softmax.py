"""A softmax or its logarithm, outside attention and cross-entropy."""

import functools
from collections.abc import Iterator

from harness.engine.graph.layouts import Probe
from harness.engine.graph.patterns._operation import Operation
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.patterns._rows import OF_SOFTMAXES, Derived, Row, agree, find_on_rows
from harness.engine.graph.steps import Graph, Step
from harness.engine.graph.tracing import At


def find(graph: Graph, steps: list[Step]) -> Iterator[Pattern]:
    def read(probe: Probe, x: At, anchor: Step, free: set[Step]) -> Pattern | None:
        row = Row(graph, probe, x, free)
        return row.longest(anchor, functools.partial(_softmax, row))

    has_exponential = any("exp" in step.name or "softmax" in step.name for step in steps)
    return find_on_rows(graph, steps, OF_SOFTMAXES if has_exponential else (), read)


def _softmax(row: Row, result: Derived) -> Operation | None:
    logarithm = row.log_softmax(row.x.values)
    for kind, expected in (("softmax", logarithm.exp()), ("log_softmax", logarithm)):
        if agree(result.values, expected):
            return Operation(
                kind,
                f"{kind}(x, -1)",
                result.steps,
                [row.elements(row.x.at), -1],
                [row.elements(result.at)],
                torch_call=f"torch.{kind}({{0}}, -1)",
                region="softmax",
            )
    return None
