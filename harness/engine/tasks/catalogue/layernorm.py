"""Each row less its mean, over its standard deviation, times a weight, plus a bias."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"rows": 32768, "cols": 8192}
CPU_SHAPE = {"rows": 4096, "cols": 2048}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
EPS = 1e-5


def make_inputs(rows: int, cols: int, *, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    sizes = (rows, cols), (cols,), (cols,)
    return [torch.randn(size, dtype=dtype, device=device) for size in sizes]


def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return library(x.to(wide), weight.to(wide), bias.to(wide)).to(x.dtype)


def library(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def slices(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**24 // x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        yield rows, (x[rows], weight, bias)


def work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each element: sum, subtract, square, sum, scale, weight, bias.
    return {"vector_flops": 7 * rows * cols, "bytes": (2 * rows + 2) * cols * dtype.itemsize}


def backward_work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # As for rmsnorm, with two more subtractions and two more sums. The bias is not read.
    return {"vector_flops": 13 * rows * cols, "bytes": (3 * rows + 3) * cols * dtype.itemsize}
