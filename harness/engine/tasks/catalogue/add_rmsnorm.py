"""A residual added to each row, then rmsnorm. Returns the normalised rows and the sums."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"rows": 16384, "cols": 8192}
CPU_SHAPE = {"rows": 2048, "cols": 2048}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
EPS = 1e-6


def make_inputs(rows: int, cols: int, *, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    sizes = (rows, cols), (rows, cols), (cols,)
    return [torch.randn(size, dtype=dtype, device=device) for size in sizes]


def reference(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.to(wide) + residual.to(wide)
    scale = torch.rsqrt(total.pow(2).mean(dim=-1, keepdim=True) + EPS)
    return (total * scale * weight.to(wide)).to(x.dtype), total.to(x.dtype)


def library(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, EPS), total


def slices(x: Tensor, residual: Tensor, weight: Tensor) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**23 // x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        yield rows, (x[rows], residual[rows], weight)


def work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each element: add, square, sum, scale, weight.
    return {"vector_flops": 5 * rows * cols, "bytes": (4 * rows + 1) * cols * dtype.itemsize}


def backward_work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # It reads the saved sums and two gradients. x and the residual share one gradient.
    return {"vector_flops": 10 * rows * cols, "bytes": (4 * rows + 2) * cols * dtype.itemsize}
