"""Rotary position embedding: each head's two halves, turned by its position's angles."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

SHAPE = {"batch": 8, "seq": 8192, "heads": 32, "head_dim": 128}
CPU_SHAPE = {"batch": 1, "seq": 2048}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
GRADIENTS = (0,)
BASE = 10_000


def make_inputs(
    batch: int, seq: int, heads: int, head_dim: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    if head_dim % 2:
        raise ValueError(f"head_dim={head_dim} must be even.")
    x = torch.randn(batch, seq, heads, head_dim, dtype=dtype, device=device)
    rates = BASE ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    angles = torch.arange(seq, device=device)[:, None] * rates
    return x, angles.cos().to(dtype), angles.sin().to(dtype)


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    first, second = x.to(wide).chunk(2, dim=-1)
    cos, sin = cos.to(wide)[:, None], sin.to(wide)[:, None]
    turned = first * cos - second * sin, second * cos + first * sin
    return torch.cat([half.to(x.dtype) for half in turned], dim=-1)


def slices(x: Tensor, cos: Tensor, sin: Tensor) -> Iterator[tuple[Any, Any]]:
    batch, seq = x.shape[:2]
    positions = max(1, 2**24 // x[0, 0].numel())
    batches = max(1, positions // seq)
    for b in range(0, batch, batches):
        for s in range(0, seq, positions):
            own = slice(b, b + batches), slice(s, s + positions)
            yield own, (x[own], cos[own[1]], sin[own[1]])


def work(batch: int, seq: int, heads: int, head_dim: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each element: two products and their sum.
    elements = batch * seq * heads * head_dim
    return {"vector_flops": 3 * elements, "bytes": (2 * elements + seq * head_dim) * dtype.itemsize}


# The gradient is the opposite turn.
backward_work = work
