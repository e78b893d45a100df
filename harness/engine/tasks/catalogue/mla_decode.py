"""Multi-head latent attention for one new token: all heads share one compressed cache.

An entry is `latent` values, which serve as key and as value, and then `rope` more of the key. The
projections are taken as folded into the queries.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"batch": 128, "heads": 128, "seq_kv": 6144, "latent": 512, "rope": 64}
CPU_SHAPE = {"batch": 4, "heads": 16, "seq_kv": 2048}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
GRADIENTS = ()


def make_inputs(
    batch: int,
    heads: int,
    seq_kv: int,
    latent: int,
    rope: int,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, int]:
    q = torch.randn(batch, heads, latent + rope, dtype=dtype, device=device)
    return q, torch.randn(batch, seq_kv, latent + rope, dtype=dtype, device=device), latent


def reference(q: Tensor, cache: Tensor, latent: int) -> Tensor:
    entries = cache.to(torch.promote_types(q.dtype, torch.float32))
    scores = q.to(entries.dtype) @ entries.mT * q.shape[-1] ** -0.5
    return (torch.softmax(scores, -1) @ entries[..., :latent]).to(q.dtype)


def library(q: Tensor, cache: Tensor, latent: int) -> Tensor:
    entries = cache[:, None]
    return F.scaled_dot_product_attention(q[:, None], entries, entries[..., :latent])[:, 0]


def slices(q: Tensor, cache: Tensor, latent: int) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**24 // cache[0].numel())
    for start in range(0, len(q), step):
        some = slice(start, start + step)
        yield some, (q[some], cache[some], latent)


def work(
    batch: int, heads: int, seq_kv: int, latent: int, rope: int, *, dtype: torch.dtype
) -> dict[str, int]:
    pairs = batch * heads * seq_kv
    return {
        "matrix_flops": 2 * (2 * latent + rope) * pairs,
        "vector_flops": 5 * pairs,
        "bytes": batch * ((heads + seq_kv) * (latent + rope) + heads * latent) * dtype.itemsize,
    }
