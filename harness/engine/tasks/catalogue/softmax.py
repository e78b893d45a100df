"""Softmax over each row."""

from collections.abc import Iterator

import torch
from torch import Tensor

SHAPE = {"rows": 2048, "cols": 131072}
CPU_SHAPE = {"rows": 2048, "cols": 4096}
DTYPES = ("fp64", "fp32", "bf16", "fp16")


def make_inputs(rows: int, cols: int, *, dtype: torch.dtype, device: torch.device) -> tuple[Tensor]:
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def reference(x: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.softmax(x.to(wide), dim=-1).to(x.dtype)


def library(x: Tensor) -> Tensor:
    return torch.softmax(x, dim=-1)


def slices(x: Tensor) -> Iterator[tuple[slice, tuple[Tensor]]]:
    step = max(1, 2**24 // x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        yield rows, (x[rows],)


def work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each element: maximum, subtract, exponential, sum, divide.
    return {"vector_flops": 5 * rows * cols, "bytes": 2 * rows * cols * dtype.itemsize}


def backward_work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # y·(dy − Σ y·dy)
    return {"vector_flops": 4 * rows * cols, "bytes": 3 * rows * cols * dtype.itemsize}
