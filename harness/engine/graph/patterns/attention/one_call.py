"""Names the call of scaled_dot_product_attention that an attention is."""

import math

from harness.engine.graph.operators import aten
from harness.engine.graph.patterns.attention.formulas import is_constant
from harness.engine.graph.patterns.attention.reading import WIDTH, Attention
from harness.engine.graph.patterns.attention.weights import KEYS
from harness.engine.graph.tracing import copies, in_input


def sdpa_name(heads_first: bool, mask: str, scale: float | None) -> str:
    order = "heads first" if heads_first else "positions first"
    return f"scaled_dot_product_attention({order}, {mask}{f', scale={scale:g}' if scale else ''})"


def call_name(attention: Attention) -> str:
    """Returns the name. Raises Mismatch unless the keys are an input."""
    graph, scores = attention.graph, attention.scores
    query, key = attention.queries[0], attention.keys[0]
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
    heads_first = in_input(graph, key.probe, key.at, KEYS)[1] == -2
    return sdpa_name(heads_first, mask, None if is_usual else scale)
