"""One new token for each sequence, attending to a paged KV cache with ragged lengths.

The lengths are spread evenly from half of `seq_kv` to one and a half times it, and the pages lie in
random order. The lengths come twice: as a tensor for kernels, and as numbers for a compiler.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"batch": 64, "heads": 32, "kv_heads": 8, "seq_kv": 4096, "page": 16, "head_dim": 128}
CPU_SHAPE = {"batch": 4, "seq_kv": 1024}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
GRADIENTS = ()


def _lengths(batch: int, seq_kv: int) -> tuple[int, ...]:
    rising = [max(1, seq_kv * (batch + 2 * each + 1) // (2 * batch)) for each in range(batch)]
    return tuple(rising[-1 - each // 2] if each % 2 else rising[each // 2] for each in range(batch))


def make_inputs(
    batch: int,
    heads: int,
    kv_heads: int,
    seq_kv: int,
    page: int,
    head_dim: int,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, tuple[int, ...]]:
    if heads % kv_heads:
        raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}.")
    lengths = _lengths(batch, seq_kv)
    pages = [-(-length // page) for length in lengths]
    q = torch.randn(batch, heads, head_dim, dtype=dtype, device=device)
    k = torch.randn(sum(pages), page, kv_heads, head_dim, dtype=dtype, device=device)
    owned = torch.randperm(sum(pages), dtype=torch.int32, device=device).split(pages)
    table = torch.stack([F.pad(each, (0, max(pages) - len(each))) for each in owned])
    used = torch.tensor(lengths, dtype=torch.int32, device=device)
    return q, k, torch.randn_like(k), table, used, lengths


def reference(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, used: Tensor, lengths: tuple[int, ...]
) -> Tensor:
    wide, (_, page, kv_heads, head_dim) = torch.promote_types(q.dtype, torch.float32), k.shape
    answers = []
    for query, pages, length in zip(q, table, lengths, strict=True):
        pages = pages[: -(-length // page)]
        keys, values = (
            each[pages].flatten(0, 1)[:length].transpose(0, 1).to(wide) for each in (k, v)
        )
        scores = query.to(wide).unflatten(0, (kv_heads, -1)) @ keys.mT * head_dim**-0.5
        answers.append((torch.softmax(scores, -1) @ values).flatten(0, 1))
    return torch.stack(answers).to(q.dtype)


def library(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, used: Tensor, lengths: tuple[int, ...]
) -> Tensor:
    # Torch has no kernel that reads pages in place.
    keys, values = (each[table].flatten(1, 2).transpose(1, 2) for each in (k, v))
    live = torch.arange(keys.shape[2], device=q.device) < used[:, None, None, None]
    groups = q.unflatten(1, (k.shape[2], -1))
    return F.scaled_dot_product_attention(groups, keys, values, live).flatten(1, 2)


def slices(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, used: Tensor, lengths: tuple[int, ...]
) -> Iterator[tuple[slice, Any]]:
    for each, length in enumerate(lengths):
        one, pages = slice(each, each + 1), table[each, : -(-length // k.shape[1])]
        in_order = torch.arange(len(pages), device=q.device)[None]
        yield one, (q[one], k[pages], v[pages], in_order, used[one], (length,))


def work(
    batch: int,
    heads: int,
    kv_heads: int,
    seq_kv: int,
    page: int,
    head_dim: int,
    *,
    dtype: torch.dtype,
) -> dict[str, int]:
    lengths = _lengths(batch, seq_kv)
    tokens, pages = sum(lengths), sum(-(-length // page) for length in lengths)
    values = 2 * (batch * heads + tokens * kv_heads) * head_dim
    return {
        "matrix_flops": 4 * head_dim * heads * tokens,
        "vector_flops": 5 * heads * tokens,
        "bytes": values * dtype.itemsize + (pages + batch) * torch.int32.itemsize,
    }
