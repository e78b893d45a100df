"""The work of whole library calls: attention, and recurrent layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.engine.graph.attention import UNKNOWN_MASK
from harness.engine.graph.masks import Constant, hidden_share, triangle, true_share
from harness.engine.tensors import tensors_in


@dataclass(frozen=True)
class FusedCall:
    result: Any
    operands: list[Tensor]  # the first two set the precision
    matrix_flops: float
    vector_flops: float
    by_cudnn: bool = False
    doubt: str = ""


def _attention(
    func: Any,
    constant: Callable[[Tensor], Constant | Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> FusedCall:
    seq, seq_kv = query.shape[-2], key.shape[-2]
    operands, visible = [query, key, value], 1.0 if attn_mask is None else None
    if is_causal or type(attn_mask).__name__ == "CausalBias":
        from_the_end = "LOWER_RIGHT" in repr(getattr(attn_mask, "variant", None))
        visible = triangle(seq, seq_kv, (seq_kv - seq) * from_the_end) / (seq * seq_kv)
    elif attn_mask is not None:
        operands.append(attn_mask)
        visible = _visible_share(constant(attn_mask), attn_mask.dtype == torch.bool)
    if query.is_meta:
        result = query.new_empty((*query.shape[:-1], value.shape[-1]))
    else:
        result = func(query, key, value, attn_mask, dropout_p, is_causal, **options)
    pairs = math.prod(query.shape[:-1]) * seq_kv * (1 if visible is None else visible)
    flops = 2 * pairs * (query.shape[-1] + value.shape[-1])
    doubt = UNKNOWN_MASK if visible is None else ""
    return FusedCall(result, operands, flops, 5 * pairs, doubt=doubt)


def _visible_share(mask: Constant | Tensor, is_boolean: bool) -> float | None:
    if isinstance(mask, Tensor):
        if mask.is_meta:
            return None
        mask = Constant(torch.ops.aten.alias.default, (mask,), {}, torch.Size())
    if is_boolean:
        return true_share(mask)
    hidden = hidden_share("add", (mask,))
    return None if hidden is None else 1 - hidden


def _recurrent(func: Any, constant: Any, source: Tensor, *args: Any) -> FusedCall:
    """Each token passes through every weight matrix once."""
    packed = not isinstance(args[2], bool)
    weights = args[2] if packed else args[1]
    tokens = math.prod(source.shape[:-1])
    if source.is_meta and not packed:
        # Meta tensors would be taken through every time step.
        time = 1 if args[-1] else 0
        step, *states = func(source.narrow(time, 0, 1), *args)
        result = (source.new_empty((*source.shape[:-1], step.shape[-1])), *states)
    else:
        result = func(source, *args)
    matrices = [each for each in weights if each.dim() == 2]
    operands = [source, *weights, *tensors_in(args[packed])]
    flops = 2 * tokens * sum(each.numel() for each in matrices)
    # An addition and an activation for each gate, which two matrices feed.
    return FusedCall(result, operands, flops, tokens * sum(map(len, matrices)), by_cudnn=True)


RULES: dict[Any, Callable[..., FusedCall]] = {
    torch.nn.functional.scaled_dot_product_attention: _attention,
    torch.lstm: _recurrent,
    torch.gru: _recurrent,
    torch.rnn_tanh: _recurrent,
    torch.rnn_relu: _recurrent,
}
