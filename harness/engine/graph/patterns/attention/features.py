"""Folds a bias of low rank into the product of queries and keys, so that it is never stored."""

import dataclasses
import math
from collections.abc import Sequence

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.layouts import Digit, Layout, regrouped
from harness.engine.graph.obstacles import Unserved
from harness.engine.graph.patterns.attention.backends import Operands
from harness.engine.graph.patterns.attention.weights import KEYS
from harness.engine.graph.tracing import Source

_WIDEST = 256  # that the fused kernels take


def with_bias(
    block: Block, given: Operands, bias: Source, axes: Sequence[Sequence[Digit]]
) -> Operands:
    """Adds a bias that depends on one short digit of a key's position, such as its row in an image.

    Each query gets its biases as further features, and each key that digit as a one-hot.
    """
    runs = bias.layout.axes[KEYS]
    moving = [at for at, (_, stride) in enumerate(runs) if stride]
    if len(moving) != 1 or len(runs) == 1 or given.widths[0] + runs[moving[0]][0] > _WIDEST:
        raise Unserved("its bias is not of low rank")
    [at] = moving
    count, weight = runs[at][0], math.prod(size for size, _ in runs[at + 1 :])
    layout = regrouped(bias.layout, axes, KEYS)
    table = block.located(bias).along(Layout(layout.offset, (*layout.axes[:-1], (runs[at],))))
    of_queries = f"({table.tensor()} / {given.scale!r}).to({given.dtype})"
    digits = f"torch.arange({bias.layout.sizes[KEYS]}, device=device) // {weight} % {count}"
    hot = f"(({digits})[:, None] == torch.arange({count}, device=device)).to({given.dtype})"
    of_keys = f"{hot}.expand(*{given.keys[0]}.shape[:2], -1, -1)"
    return dataclasses.replace(
        given,
        queries=[*given.queries, block.let("q", of_queries)],
        keys=[*given.keys, block.let("k", of_keys)],
        widths=(given.widths[0] + count, given.widths[1]),
    )
