"""Reads the steps after a product that its kernel can do: scales, a bias and an activation."""

from dataclasses import dataclass, field

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.codegen.text import Located
from harness.engine.graph.layouts import Probe
from harness.engine.graph.products import Factors
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, Written, copied_operand, onward

BATCH, ROWS, COLUMNS = range(3)  # the axes of each matrix's Probe


@dataclass
class Epilogue:
    result: At  # after all of it
    factor: float = 1
    scales: list[Located] = field(default_factory=list)  # each is a row or a column
    bias: Located | None = None
    activation: str | None = None


def epilogue_of(block: Block, factors: Factors, probe: Probe, takes_scales: bool) -> Epilogue:
    """A kernel that takes scales takes no activation."""
    graph, step, at = block.program.graph, factors.step, factors.result_at(*probe.coordinates)
    found = Epilogue(at, step.kwargs.get("alpha", 1))
    if factors.addend:
        assert at.written
        bias = block.locate(probe, at.written.operand(factors.addend))
        if not _is_per_column(bias) or step.kwargs.get("beta", 1) != 1:
            return found
        found.bias = bias
    while written := onward(at, graph.sole_reader(at.view)):
        step, before, at = written.step, at.view.buffer, written.at
        if copied_operand(step, narrows=True):
            continue
        if found.bias:
            if not takes_scales and _is_fused_activation(step):
                found.result, found.activation = at, step.name
            break
        others = [each for each in step.args if getattr(each, "buffer", None) is not before]
        is_known = step.name == "add" or (step.name == "mul" and takes_scales)
        if not is_known or step.kwargs or len(others) != 1:
            break
        if not _take_in(block, probe, written, others[0], found):
            break
        found.result = at
    return found


def _take_in(block: Block, probe: Probe, written: Written, other: object, into: Epilogue) -> bool:
    adds = written.step.name == "add"
    if isinstance(other, int | float) and not adds:
        into.factor *= other
        return True
    if not isinstance(other, View) or other.value.distinct > max(probe.sizes):
        return False
    found = block.locate(probe, written.operand(other))
    if adds and _is_per_column(found):
        into.bias = found
    elif not adds and not (found.layout.varies(ROWS) and found.layout.varies(COLUMNS)):
        into.scales.append(found)
    else:
        return False
    return True


def _is_per_column(found: Located) -> bool:
    return not (found.layout.varies(BATCH) or found.layout.varies(ROWS))


def _is_fused_activation(step: Step) -> bool:
    """cuBLAS's GELU is the one with tanh."""
    return step.name == "relu" or (step.name == "gelu" and step.kwargs.get("approximate") == "tanh")


def is_returned_wide(graph: Graph, at: At) -> bool:
    while (written := onward(at, graph.sole_reader(at.view))) and copied_operand(written.step):
        at = written.at
    return graph.returns(at.view) and at.view.dtype.itemsize > 2
