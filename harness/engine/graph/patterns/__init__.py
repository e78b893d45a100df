"""The parts of a graph for which torch has a better call than the operators that spell them out."""

from harness.engine.graph.patterns.attention.reading import Attention, find_attention
from harness.engine.graph.patterns.experts.reading import (
    Experts,
    Sequences,
    find_experts,
    find_sequences,
)
from harness.engine.graph.products import Convolution, Product, factors_of
from harness.engine.graph.steps import Graph, steps_behind

Pattern = Attention | Sequences | Experts | Product | Convolution


def find_patterns(graph: Graph) -> list[Pattern]:
    """In order. No step is in two, and the answer depends on each."""
    changed = [view for step in graph.steps for view in step.writes if view.buffer.is_input]
    live = steps_behind([*graph.outputs, *changed])
    # A call of flex_attention, or one with dropout, is the best that torch has already.
    spelled_out = [
        each
        for each in find_attention(graph, live)
        if each.products[-1].name != "attention" or (each.products[-1].func and not each.obstacle)
    ]
    found: list[Pattern] = [*find_sequences(spelled_out)]
    taken = {step for pattern in found for step in pattern.products}
    found += find_experts(live, taken)
    taken = {step for pattern in found for step in pattern.products}
    for step in (each for each in live if each not in taken and each.matrix_flops):
        if factors := factors_of(step):
            found.append(Product(factors))
        elif step.name == "convolution":
            found.append(Convolution(step))
    return sorted(found, key=lambda pattern: pattern.products[-1].index)


def puts_in_doubt(pattern: Pattern, graph: Graph) -> bool:
    """Whether running it as it is written can be several times slower than torch's best call."""
    if isinstance(pattern, Convolution):
        return graph.device.type != "cpu"
    if isinstance(pattern, Experts):
        return graph.waits_for_data
    return not isinstance(pattern, Product)  # for which the precision alone decides
