"""softmax(Q·Kᵀ / √head_dim)·V, optionally causal, optionally with grouped heads.

Under a causal mask the queries are the last `seq` of the `seq_kv` positions, as in decoding.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

SHAPE = {
    "batch": 2,
    "heads": 16,
    "kv_heads": "heads",
    "seq": 4096,
    "seq_kv": "seq",
    "head_dim": 128,
    "causal": False,
}
CPU_SHAPE = {"batch": 1, "heads": 8, "seq": 1024, "head_dim": 64}
DTYPES = ("fp64", "fp32", "bf16", "fp16")


def make_inputs(
    batch: int,
    heads: int,
    kv_heads: int,
    seq: int,
    seq_kv: int,
    head_dim: int,
    causal: bool,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor, bool]:
    if heads % kv_heads:
        raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}.")
    if causal and seq > seq_kv:
        raise ValueError(f"with causal=true, seq={seq} must not exceed seq_kv={seq_kv}.")
    q = torch.randn(batch, heads, seq, head_dim, dtype=dtype, device=device)
    k = torch.randn(batch, kv_heads, seq_kv, head_dim, dtype=dtype, device=device)
    return q, k, torch.randn_like(k), causal


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = k.to(wide), v.to(wide)
    if (group := q.shape[1] // k.shape[1]) > 1:
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    scores = q.to(wide) @ keys.transpose(-2, -1) * q.shape[-1] ** -0.5
    if causal:
        seq, seq_kv = scores.shape[-2:]
        future = torch.ones(seq, seq_kv, dtype=torch.bool, device=q.device).triu(seq_kv - seq + 1)
        scores = scores.masked_fill(future, -torch.inf)
    return (torch.softmax(scores, dim=-1) @ values).to(q.dtype)


def library(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    seq, seq_kv = q.shape[2], k.shape[2]
    # is_causal aligns the first query with the first key. A lone query needs no mask at all.
    mask = causal_lower_right(seq, seq_kv) if causal and 1 < seq < seq_kv else None
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and seq == seq_kv, enable_gqa=q.shape[1] != k.shape[1]
    )


def slices(
    q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Iterator[tuple[Any, tuple[Tensor, Tensor, Tensor, bool]]]:
    batch, heads, seq, head_dim = q.shape
    _, kv_heads, seq_kv, _ = k.shape
    group = heads // kv_heads
    # About 2**24 elements a slice: first as many queries as fit, then heads, then batches.
    queries = max(1, min(seq, 2**24 // (group * seq_kv)))
    groups = max(1, 2**24 // (group * seq_kv * max(queries, head_dim)))
    batches = max(1, groups // kv_heads)
    starts = range(0, batch, batches), range(0, kv_heads, groups), range(0, seq, queries)
    for b, h, s in itertools.product(*starts):
        end = min(s + queries, seq)
        own = slice(b, b + batches), slice(h * group, (h + groups) * group), slice(s, end)
        seen = own[0], slice(h, h + groups), slice(seq_kv - seq + end if causal else seq_kv)
        yield own, (q[own], k[seen], v[seen], causal)


def work(
    batch: int,
    heads: int,
    kv_heads: int,
    seq: int,
    seq_kv: int,
    head_dim: int,
    causal: bool,
    *,
    dtype: torch.dtype,
) -> dict[str, int]:
    pairs = batch * heads * (seq * seq_kv - (seq * (seq - 1) // 2 if causal else 0))
    return {
        "matrix_flops": 4 * head_dim * pairs,
        "vector_flops": 5 * pairs,
        "bytes": 2 * batch * (heads * seq + kv_heads * seq_kv) * head_dim * dtype.itemsize,
    }


def backward_work(*, dtype: torch.dtype, **shape: Any) -> dict[str, int]:
    # Five products to the forward pass's two: the scores are computed again, not stored.
    forward = work(**shape, dtype=dtype)
    queries = shape["batch"] * shape["heads"] * shape["seq"] * shape["head_dim"] * dtype.itemsize
    return {
        "matrix_flops": forward["matrix_flops"] * 5 // 2,
        "vector_flops": forward["vector_flops"],
        "bytes": 2 * forward["bytes"] - queries,
    }
