"""What has to hold of attention's weights before a kernel can stand for them."""

import functools

import torch

from harness.engine.graph.evaluating import Unknown
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import aten
from harness.engine.graph.patterns.attention.formulas import (
    Formula,
    all_of,
    call,
    is_constant,
    tensors_of,
)
from harness.engine.graph.patterns.attention.reading import Attention
from harness.engine.graph.patterns.attention.visibility import Rows
from harness.engine.graph.steps import steps_behind


def require_plain_weights(attention: Attention, takes_zeroed_rows: bool = False) -> None:
    """Raises Mismatch unless the weights are a softmax's, up to a factor for each row."""
    if attention.obstacle:
        raise Mismatch(attention.obstacle)
    scores, first = attention.scores, attention.products[0]
    formulas = [*attention.row_factors, *scores.masks, *scores.biases, scores.changed]
    formulas += attention.zeroed_rows
    read = [view for formula in formulas for view in tensors_of(formula)]
    if first in steps_behind(e for e in read if e.source and e.source.index >= first.index):
        raise Mismatch("its weights depend on its scores in more ways than a softmax does")
    # Zeroing a weight that was hidden already changes nothing.
    for zeroed in [*attention.zeroed, *(() if takes_zeroed_rows else attention.zeroed_rows)]:
        both = all_of([zeroed, *attention.scores.masks])
        rows = Rows(attention.graph, attention.sizes, both)
        try:
            if not rows.of(both, rows.sample()).any():
                continue
        except Unknown:
            pass
        raise Mismatch("it is masked after the softmax")


def row_factor(attention: Attention) -> Formula | None:
    """Returns what each row of a plain softmax is multiplied by, unless that cancels out."""
    if not attention.row_factors:
        return None
    factor = functools.reduce(functools.partial(call, aten.mul), attention.row_factors)
    if not is_constant(factor):
        return factor
    rows = Rows(attention.graph, attention.sizes, factor)
    found = [rows.of(factor, rows.sample(), lse=torch.tensor(each)) for each in (-2.0, 0.3, 9.0)]
    return None if all((each - 1).abs().max() < 1e-5 for each in found) else factor
