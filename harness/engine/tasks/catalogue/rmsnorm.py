"""Each row divided by its root mean square, times a weight."""

from collections.abc import Iterator

import torch
from torch import Tensor

SHAPE = {"rows": 32768, "cols": 8192}
CPU_SHAPE = {"rows": 4096, "cols": 2048}
DTYPES = ("fp64", "fp32", "bf16", "fp16")

EPS = 1e-6


def make_inputs(
    rows: int, cols: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, cols, dtype=dtype, device=device)
    return x, torch.randn(cols, dtype=dtype, device=device)


def reference(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = torch.rsqrt(wide.pow(2).mean(dim=-1, keepdim=True) + EPS)
    return (wide * scale * weight.to(wide.dtype)).to(x.dtype)


def library(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)


def slices(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
    step = max(1, 2**24 // x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        yield rows, (x[rows], weight)


def work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each element: square, sum, scale, weight.
    return {"vector_flops": 4 * rows * cols, "bytes": (2 * rows + 1) * cols * dtype.itemsize}


def backward_work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # Normalise, weigh dy, two products with their sums, and three steps to dx.
    return {"vector_flops": 9 * rows * cols, "bytes": (3 * rows + 2) * cols * dtype.itemsize}
