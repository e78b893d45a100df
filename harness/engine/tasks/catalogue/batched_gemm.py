"""C = A·Bᵀ for each of a batch of pairs, with A m×k and B n×k."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

SHAPE = {"batch": 32, "m": 2048, "n": 2048, "k": 1024}
CPU_SHAPE = {"batch": 8, "m": 512, "n": 512, "k": 512}
DTYPES = ("fp64", "fp32", "bf16", "fp16")


def make_inputs(
    batch: int, m: int, n: int, k: int, *, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    return [torch.randn(batch, rows, k, dtype=dtype, device=device) for rows in (m, n)]


def reference(a: Tensor, b: Tensor) -> Tensor:
    wide = torch.promote_types(a.dtype, torch.float32)
    return library(a.to(wide), b.to(wide)).to(a.dtype)


def library(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b.mT)


def slices(a: Tensor, b: Tensor) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**24 // max(a[0].numel(), b[0].numel(), a.shape[1] * b.shape[1]))
    for start in range(0, len(a), step):
        some = slice(start, start + step)
        yield some, (a[some], b[some])


def work(batch: int, m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    moved = batch * ((m + n) * k + m * n) * dtype.itemsize
    return {"matrix_flops": 2 * batch * m * n * k, "bytes": moved}


def backward_work(batch: int, m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    moved = batch * (2 * (m + n) * k + m * n) * dtype.itemsize
    return {"matrix_flops": 4 * batch * m * n * k, "bytes": moved}
