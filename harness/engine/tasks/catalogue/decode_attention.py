"""One new token for each sequence, attending to a full KV cache with grouped heads."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"batch": 32, "heads": 32, "kv_heads": 8, "seq_kv": 8192, "head_dim": 128}
CPU_SHAPE = {"batch": 4, "seq_kv": 1024}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
GRADIENTS = ()


def make_inputs(
    batch: int,
    heads: int,
    kv_heads: int,
    seq_kv: int,
    head_dim: int,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    if heads % kv_heads:
        raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}.")
    q = torch.randn(batch, heads, head_dim, dtype=dtype, device=device)
    k = torch.randn(batch, kv_heads, seq_kv, head_dim, dtype=dtype, device=device)
    return q, k, torch.randn_like(k)


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide).unflatten(1, (k.shape[1], -1)) @ k.to(wide).mT * q.shape[-1] ** -0.5
    return (torch.softmax(scores, -1) @ v.to(wide)).flatten(1, 2).to(q.dtype)


def library(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # A group's heads go in as queries of one head, so every backend reads the cache only once.
    return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v).flatten(1, 2)


def slices(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**24 // k[0].numel())
    for start in range(0, len(q), step):
        some = slice(start, start + step)
        yield some, (q[some], k[some], v[some])


def work(
    batch: int, heads: int, kv_heads: int, seq_kv: int, head_dim: int, *, dtype: torch.dtype
) -> dict[str, int]:
    pairs = batch * heads * seq_kv
    return {
        "matrix_flops": 4 * head_dim * pairs,
        "vector_flops": 5 * pairs,
        "bytes": 2 * batch * (heads + kv_heads * seq_kv) * head_dim * dtype.itemsize,
    }
