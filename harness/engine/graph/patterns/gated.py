"""A gated activation: one tensor times an activation of another, as in SwiGLU."""

import functools
from collections.abc import Callable, Iterator

import torch.nn.functional as F
from torch import Tensor

from harness.engine.graph.layouts import Probe
from harness.engine.graph.patterns._operation import Operation
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.patterns._rows import Derived, Row, agree, find_on_rows
from harness.engine.graph.steps import Graph, Step
from harness.engine.graph.tracing import At

_ANCHORS = ("silu", "gelu", "relu", "sigmoid", "tanh", "erf", "exp")
# Each kind, with its activation and the operands that follow its two tensors.
_GATES: list[tuple[str, Callable[[Tensor], Tensor], tuple[str, ...]]] = [
    ("swiglu", F.silu, ()),
    ("geglu", F.gelu, ("none",)),
    ("geglu", functools.partial(F.gelu, approximate="tanh"), ("tanh",)),
    ("reglu", F.relu, ()),
]


def find(graph: Graph, steps: list[Step]) -> Iterator[Pattern]:
    def read(probe: Probe, gate: At, anchor: Step, free: set[Step]) -> Pattern | None:
        row = Row(graph, probe, gate, free, others=1, gated=True)
        return row.longest(anchor, functools.partial(_gated, row))

    return find_on_rows(graph, steps, _ANCHORS, read)


def _gated(row: Row, result: Derived) -> Operation | None:
    for kind, activation, options in _GATES:
        for up in result.others:
            if agree(result.values, activation(row.x.values) * up.values):
                operands = [row.elements(row.x.at), row.elements(up.at), *options]
                return Operation(kind, kind, result.steps, operands, [row.elements(result.at)])
    return None
