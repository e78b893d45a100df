"""Library calls that are one step each, since their operators differ from device to device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from harness.engine.tensors import tensors_in

WHOLE_CALLS = ("attention", "recurrent")


@dataclass(frozen=True)
class WholeCall:
    name: str  # one of WHOLE_CALLS
    func: Any  # None if it cannot be called again as it is recorded
    args: tuple[Any, ...]  # the first two tensors set the precision
    run: Callable[[], Any]
    matrix_flops: float
    vector_flops: float
    kwargs: dict[str, Any] = field(default_factory=dict)
    serial: int = 1


def rule_for(func: Any) -> Callable[..., WholeCall] | None:
    if func is F.scaled_dot_product_attention:
        return _attention
    if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
        return _recurrent
    return _flex if type(func).__name__ == "FlexAttentionHOP" else None


def _attention(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> WholeCall:
    def run() -> Any:
        if query.is_meta:
            return query.new_empty((*query.shape[:-1], value.shape[-1]))
        return func(query, key, value, attn_mask, dropout_p, is_causal, **options)

    mask, seq, seq_kv = attn_mask, query.shape[-2], key.shape[-2]
    if type(mask).__name__ == "CausalBias":
        diagonal = seq_kv - seq if "LOWER_RIGHT" in repr(mask.variant) else 0
        positions = torch.arange(max(seq, seq_kv), device=query.device)
        mask = positions[:seq, None] + diagonal >= positions[:seq_kv]
    args = query, key, value, mask, dropout_p, is_causal
    return WholeCall("attention", func, args, run, *_attention_flops(query, key, value), options)


def _flex(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    blocks: tuple[Any, ...],
    scale: float,
    *_: Any,
    **__: Any,
) -> WholeCall:
    """Records flex_attention's mask like any other. It is not run, as it would hold every score."""

    def run() -> Any:
        rows = query.new_zeros(query.shape[:-1], dtype=torch.float32)
        return query.new_zeros((*query.shape[:-1], value.shape[-1])), rows, rows.clone()

    batch, heads, seq, _width = query.shape
    mask = create_mask(blocks[-1], batch, heads, seq, key.shape[-2], query.device)
    args, flops = (query, key, value, mask, 0.0, False), _attention_flops(query, key, value)
    return WholeCall("attention", None, args, run, *flops, {"scale": scale, "enable_gqa": True})


def _attention_flops(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int]:
    """Returns the matrix FLOPs and the vector FLOPs of attention without a mask."""
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * pairs * (query.shape[-1] + value.shape[-1]), 5 * pairs


def _recurrent(func: Any, source: Tensor, *args: Any) -> WholeCall:
    """Counts a recurrent layer: each token passes through every weight matrix once."""
    packed = not isinstance(args[2], bool)
    weights = args[2] if packed else args[1]
    time = 0 if packed or not args[-1] else 1

    def run() -> Any:
        if packed or not source.is_meta:
            return func(source, *args)
        # Meta tensors would be taken through every time step.
        step, *states = func(source.narrow(time, 0, 1), *args)
        return source.new_empty((*source.shape[:-1], step.shape[-1])), *states

    tokens = math.prod(source.shape[:-1])
    matrices = [each for each in tensors_in(weights) if each.dim() == 2]
    flops = 2 * tokens * sum(each.numel() for each in matrices)
    # An addition and an activation for each gate, which two matrices feed.
    gates = tokens * sum(map(len, matrices))
    steps = len(args[0]) if packed else source.shape[time]
    return WholeCall("recurrent", func, (source, *args), run, flops, gates, serial=steps)
