"""Tells from a graph's structure alone which of its tensors are mostly zeros."""

from collections.abc import Callable

from harness.engine.graph.products import factors_of
from harness.engine.graph.steps import Graph, Step, View

_KEEP_ZEROS = ("clone", "_to_copy", "neg", "abs", "relu", "sqrt", "tanh", "sign", "tril", "triu")
_SCATTERS = ("scatter", "scatter_add")


def keeps_zeros(step: Step) -> bool:
    """Returns whether an elementwise step gives 0 wherever its first operand is 0."""
    is_test = step.name in ("ne", "gt") and step.args[1] == 0
    return step.name in _KEEP_ZEROS or is_test


def is_zero(operand: object) -> bool:
    if isinstance(operand, View):
        step = operand.source
        return bool(step and step.fill == 0 and step.writes[0].bytes == operand.buffer.bytes)
    return not operand


def densities_of(graph: Graph) -> dict[Step | None, float]:
    """Returns the largest share of each step's result that may differ from zero.

    Only one-hot tensors and diagonals count, and what is made of them.
    """
    densities: dict[Step | None, float] = {None: 1.0}

    def of(operand: object) -> float:
        return densities[operand.source] if isinstance(operand, View) else 1.0

    for step in graph.steps:
        is_made = step.fill is None and step.writes and step.writes[0].elements
        densities[step] = min(1.0, _density(step, of)) if is_made else 1.0
    return densities


def _density(step: Step, of: Callable[[object], float]) -> float:
    name, result, args = step.name, step.writes[0], step.args
    if name == "eq":
        return 1 / max(map(_counted_to, args[:2]))
    if name in ("eye", "diag_embed"):
        return 1 / result.shape[-1]
    if name in _SCATTERS and is_zero(args[0]):
        return float(args[2].elements / result.elements)
    if keeps_zeros(step) or name in ("div", "repeat"):
        return of(args[0])
    if name in ("mul", "bitwise_and", "logical_and"):
        return min(map(of, args[:2]))
    if name in ("add", "sub"):
        return sum(0 if is_zero(each) else of(each) for each in args[:2])
    if name in ("where", "masked_fill") and is_zero(args[2]):
        return of(args[0])
    if name == "sum":
        return float(args[0].elements / result.elements * of(args[0]))
    if (factors := factors_of(step)) and not factors.addend:
        return factors.k * of(factors.left) * of(factors.right)
    return 1.0


def _counted_to(operand: object) -> int:
    """Returns how many different values a tensor from `arange` has, and 1 for any other."""
    if isinstance(operand, View) and operand.source and operand.source.name == "arange":
        return operand.value.distinct
    return 1
