"""gelu(A·Bᵀ + bias), with A m×k, B n×k, and GELU's tanh form."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"m": 8192, "n": 8192, "k": 2048}
CPU_SHAPE = {"m": 1024, "n": 1024, "k": 1024}
DTYPES = ("fp32", "bf16", "fp16")


def make_inputs(
    m: int, n: int, k: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    a, b, bias = (torch.randn(size, dtype=dtype, device=device) for size in ((m, k), (n, k), (n,)))
    # Large sums would all lie where GELU is a straight line.
    return a, b.mul_(k**-0.5), bias


def reference(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    wide = torch.promote_types(a.dtype, torch.float32)
    return F.gelu(F.linear(a.to(wide), b.to(wide), bias.to(wide)), approximate="tanh").to(a.dtype)


def library(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    # The fused call has no gradient, and on a CPU it takes GELU's other form.
    if a.is_cuda and not a.requires_grad:
        return torch._addmm_activation(bias, a, b.T, use_gelu=True)
    return F.gelu(F.linear(a, b, bias), approximate="tanh")


def slices(a: Tensor, b: Tensor, bias: Tensor) -> Iterator[tuple[Any, Any]]:
    step = max(1, min(2**12, 2**24 // a.shape[1]))
    for i in range(0, len(a), step):
        for j in range(0, len(b), step):
            rows, cols = slice(i, i + step), slice(j, j + step)
            yield (rows, cols), (a[rows], b[cols], bias[cols])


def work(m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each output: the bias, and five for GELU.
    moved = ((m + n) * k + n + m * n) * dtype.itemsize
    return {"matrix_flops": 2 * m * n * k, "vector_flops": 6 * m * n, "bytes": moved}


def backward_work(m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    # It also reads the saved sums. For each: nine for GELU's slope, and one for the bias.
    moved = (2 * (m + n) * k + n + 2 * m * n) * dtype.itemsize
    return {"matrix_flops": 4 * m * n * k, "vector_flops": 10 * m * n, "bytes": moved}
