"""The library call of a task that is one product or one attention, and nothing else."""

import math

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.layouts import Probe
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns import Pattern
from harness.engine.graph.patterns.attention.formulas import aten, is_constant
from harness.engine.graph.patterns.attention.reading import WIDTH, Attention
from harness.engine.graph.patterns.attention.softmax import row_factor, used_statistics
from harness.engine.graph.patterns.attention.weights import KEYS
from harness.engine.graph.patterns.attention.writing import write_attention
from harness.engine.graph.patterns.product.narrow import write_narrow
from harness.engine.graph.products import Factors, Product
from harness.engine.graph.steps import Graph
from harness.engine.graph.tracing import At, copies, in_base
from harness.engine.kernels.guessing.matching import attention_name


def one_call(graph: Graph, patterns: list[Pattern], device: torch.device) -> tuple[str, Program]:
    """Its name, and the program that makes it. Raises Mismatch if there is none."""
    program = Program(graph, device)
    if len(patterns) != 1 or graph.obstacle or graph.host_reads:
        raise Mismatch("it is not one call")
    [pattern] = patterns
    if isinstance(pattern, Product):
        write_narrow(program, pattern.factors, careful=False)
    elif isinstance(pattern, Attention):
        write_attention(program, pattern, "sdpa")
        if used_statistics(pattern) or row_factor(pattern) is not None:
            raise Mismatch("it needs more than the call's result")
    else:
        raise Mismatch("it is not one call")
    program.finish()
    if program.steps:
        raise Mismatch("it does more than one call")
    if isinstance(pattern, Product):
        return _product_name(graph, pattern.factors), program
    return _attention_name(graph, pattern), program


def _in_input(graph: Graph, probe: Probe, at: At, axis: int) -> tuple[int, int]:
    """Which input they are in, and its dimension along the axis, counted from the last."""
    *_, (earliest, _) = copies(graph, at, scaled=True)
    found = in_base(graph, earliest)
    if found is None or found[0].value not in graph.inputs:
        raise Mismatch("an operand is not an input")
    moving = [dim for dim, each in enumerate(found[1]) if probe.varies(each, axis)]
    return graph.inputs.index(found[0].value), max(moving, default=len(found[1]) - 1) - len(
        found[1]
    )


def _product_name(graph: Graph, factors: Factors) -> str:
    left, right = (_in_input(graph, *each, 2) for each in factors.operands())
    if len(graph.inputs) == 3:
        return f"linear(x, weight{'.mT' if right[1] == -1 else ''}, bias)"
    names = ("b", "a") if left[0] > right[0] else ("a", "b" if left[0] < right[0] else "a")
    turned = ["" if dim == -1 else ".mT" for _, dim in (left, right)]
    return f"{names[0]}{turned[0]} @ {names[1]}{turned[1]}"


def _attention_name(graph: Graph, attention: Attention) -> str:
    query, key, scores = attention.queries[0], attention.keys[0], attention.scores
    mask = "mask" if scores.masks or scores.biases else "no mask"
    if scores.masks and not scores.biases:
        band = attention.visibility.band
        if not is_constant(scores.masks[0]):
            is_inverted = getattr(scores.masks[0], "func", None) is aten.bitwise_not
            mask = "inverted mask" if is_inverted else "mask"
        elif band and band.high == 0 and band.low == 1 - attention.sizes[KEYS]:
            mask = "causal"
    factors = [list(copies(graph, each.at, scaled=True))[-1][1] for each in (query, key)]
    scale = query.factor * math.prod(factors)
    is_usual = math.isclose(scale, query.probe.sizes[WIDTH] ** -0.5, rel_tol=1e-6)
    heads_first = _in_input(graph, key.probe, key.at, KEYS)[1] == -2
    return attention_name(heads_first, mask, None if is_usual else scale)
