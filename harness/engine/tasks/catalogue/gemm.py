"""C = A·Bᵀ, with A m×k and B n×k.

fp8 inputs give a bf16 product and int8 inputs an int32 one, as the vendor's kernels do.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

SHAPE = {"m": 8192, "n": 8192, "k": 8192}
CPU_SHAPE = {"m": 1024, "n": 1024, "k": 1024}

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_PRODUCT_DTYPES = {**dict.fromkeys(_FP8, torch.bfloat16), torch.int8: torch.int32}


def make_inputs(
    m: int, n: int, k: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    def normal(rows: int) -> Tensor:
        if dtype not in _PRODUCT_DTYPES:
            return torch.randn(rows, k, dtype=dtype, device=device)
        values = torch.randn(rows, k, dtype=torch.bfloat16, device=device)
        # Small integers keep the reference's fp32 sums exact.
        return (values.mul_(8).round_() if dtype == torch.int8 else values).to(dtype)

    return normal(m), normal(n)


def reference(a: Tensor, b: Tensor) -> Tensor:
    wide = torch.float64 if a.dtype == torch.float64 else torch.float32
    return (a.to(wide) @ b.to(wide).T).to(_PRODUCT_DTYPES.get(a.dtype, a.dtype))


def library(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.int8:
        return torch._int_mm(a, b.T)
    if a.dtype in _FP8:
        one = _one(a.device)
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
    return a @ b.T


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def slices(a: Tensor, b: Tensor) -> Iterator[tuple[Any, tuple[Tensor, Tensor]]]:
    step = max(1, min(2**12, 2**24 // a.shape[1]))
    for i in range(0, len(a), step):
        for j in range(0, len(b), step):
            rows, cols = slice(i, i + step), slice(j, j + step)
            yield (rows, cols), (a[rows], b[cols])


def work(m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    product_bytes = m * n * _PRODUCT_DTYPES.get(dtype, dtype).itemsize
    return {"matrix_flops": 2 * m * n * k, "bytes": (m + n) * k * dtype.itemsize + product_bytes}


def backward_work(m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    return {"matrix_flops": 4 * m * n * k, "bytes": (2 * (m + n) * k + m * n) * dtype.itemsize}
