"""Causal attention within each of several packed sequences, with grouped heads.

The lengths are spread evenly from half of `seq` to one and a half times it. The sequences' bounds
come twice: as a tensor for kernels, and as numbers for a compiler.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"batch": 16, "heads": 32, "kv_heads": 8, "seq": 1536, "head_dim": 128}
CPU_SHAPE = {"batch": 4, "heads": 8, "seq": 256}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
GRADIENTS = ()


def _lengths(batch: int, seq: int) -> list[int]:
    rising = [max(1, seq * (batch + 2 * each + 1) // (2 * batch)) for each in range(batch)]
    return [rising[-1 - each // 2] if each % 2 else rising[each // 2] for each in range(batch)]


def make_inputs(
    batch: int,
    heads: int,
    kv_heads: int,
    seq: int,
    head_dim: int,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor, Tensor, tuple[int, ...]]:
    if heads % kv_heads:
        raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}.")
    bounds = (0, *accumulate(_lengths(batch, seq)))
    q = torch.randn(bounds[-1], heads, head_dim, dtype=dtype, device=device)
    k = torch.randn(bounds[-1], kv_heads, head_dim, dtype=dtype, device=device)
    return q, k, torch.randn_like(k), torch.tensor(bounds, dtype=torch.int32, device=device), bounds


def reference(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, bounds: tuple[int, ...]) -> Tensor:
    wide, group = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    answers = []
    for start, end in pairwise(bounds):
        queries, keys, values = (each[start:end].transpose(0, 1).to(wide) for each in (q, k, v))
        keys, values = (each.repeat_interleave(group, 0) for each in (keys, values))
        later = torch.ones(end - start, end - start, dtype=torch.bool, device=q.device).triu(1)
        scores = (queries @ keys.mT * q.shape[-1] ** -0.5).masked_fill(later, -torch.inf)
        answers.append((torch.softmax(scores, -1) @ values).transpose(0, 1))
    return torch.cat(answers).to(q.dtype)


def library(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, bounds: tuple[int, ...]) -> Tensor:
    if q.is_cuda and q.itemsize == 2:
        most = max(end - start for start, end in pairwise(bounds))
        flash = torch.ops.aten._flash_attention_forward
        answer: Tensor = flash(q, k, v, offsets, offsets, most, most, 0.0, True, False)[0]
        return answer
    answers = []
    for start, end in pairwise(bounds):
        a, b, c = (each[None, start:end].transpose(1, 2) for each in (q, k, v))
        answer = F.scaled_dot_product_attention(a, b, c, is_causal=True, enable_gqa=True)
        answers.append(answer[0].transpose(0, 1))
    return torch.cat(answers)


def slices(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, bounds: tuple[int, ...]
) -> Iterator[tuple[Any, Any]]:
    group = q.shape[1] // k.shape[1]
    for start, end in pairwise(bounds):
        for head in range(k.shape[1]):
            own, shared = slice(head * group, (head + 1) * group), slice(head, head + 1)
            rows = slice(start, end)
            parts = q[rows, own], k[rows, shared], v[rows, shared]
            yield (rows, own), (*parts, offsets, (0, end - start))


def work(
    batch: int, heads: int, kv_heads: int, seq: int, head_dim: int, *, dtype: torch.dtype
) -> dict[str, int]:
    lengths = _lengths(batch, seq)
    pairs = heads * sum(length * (length + 1) // 2 for length in lengths)
    values = 2 * sum(lengths) * (heads + kv_heads) * head_dim
    return {
        "matrix_flops": 4 * head_dim * pairs,
        "vector_flops": 5 * pairs,
        "bytes": values * dtype.itemsize + (batch + 1) * torch.int32.itemsize,
    }
