"""A·Bᵀ in fp8, with an fp32 scale for each 1×128 block of A and each 128×128 block of B, to bf16.

A's scales are stored column by column, as cuBLAS takes them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

SHAPE = {"m": 8192, "n": 8192, "k": 4096}
CPU_SHAPE = {"m": 1024, "n": 1024, "k": 1024}
DTYPE = "fp8"
DTYPES = (DTYPE,)
GRADIENTS = ()
BLOCK = 128


def make_inputs(
    m: int, n: int, k: int, *, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    if n % BLOCK or k % BLOCK:
        raise ValueError(f"n={n} and k={k} must be multiples of {BLOCK}.")
    a, b = (torch.randn(rows, k, dtype=torch.bfloat16, device=device).to(dtype) for rows in (m, n))
    a_scales = torch.rand(k // BLOCK, m, device=device).add_(0.5).T
    return [a, b, a_scales, torch.rand(n // BLOCK, k // BLOCK, device=device).add_(0.5)]


def _dequantised(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> tuple[Tensor, Tensor]:
    for_b = b_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return a.float() * a_scales.repeat_interleave(BLOCK, 1), b.float() * for_b


def reference(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    a, b = _dequantised(a, b, a_scales, b_scales)
    return (a @ b.T).bfloat16()


def library(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    if a.is_cuda:
        return torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16)
    a, b = _dequantised(a, b, a_scales, b_scales)
    return a.bfloat16() @ b.bfloat16().T


def slices(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Iterator[tuple[Any, Any]]:
    step = BLOCK * max(1, min(2**12, 2**24 // a.shape[1]) // BLOCK)
    for i in range(0, len(a), step):
        for j in range(0, len(b), step):
            rows, cols = slice(i, i + step), slice(j, j + step)
            scales = a_scales[rows], b_scales[j // BLOCK : (j + step) // BLOCK]
            yield (rows, cols), (a[rows], b[cols], *scales)


def work(m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    scales = (m + n // BLOCK) * (k // BLOCK)
    return {
        "matrix_flops": 2 * m * n * k,
        # Each block's sum is scaled and added.
        "vector_flops": 2 * m * n * (k // BLOCK),
        "bytes": (m + n) * k + scales * torch.float32.itemsize + m * n * torch.bfloat16.itemsize,
    }
