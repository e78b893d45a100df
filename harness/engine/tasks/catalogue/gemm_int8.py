"""A·Bᵀ in int8, with an fp32 scale for each row of A and of B, to bf16.

The reference is the vendor's product wherever that takes the sizes. A compiler can fuse the rest.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

SHAPE = {"m": 8192, "n": 8192, "k": 4096}
CPU_SHAPE = {"m": 1024, "n": 1024, "k": 1024}
DTYPE = "int8"
DTYPES = (DTYPE,)
GRADIENTS = ()


def make_inputs(
    m: int, n: int, k: int, *, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    normal = [torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n)]
    scales = [torch.rand(size, device=device) + 0.5 for size in ((m, 1), (1, n))]
    return [*(each.mul_(8).round_().to(dtype) for each in normal), *scales]


def reference(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    fits = len(a) > 16 and len(b) % 8 == a.shape[1] % 8 == 0
    # The integers are small enough for fp32 sums to be exact.
    product = torch._int_mm(a, b.T) if fits else a.float() @ b.float().T
    return (product * a_scales * b_scales).bfloat16()


def slices(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Iterator[tuple[Any, Any]]:
    step = max(1, min(2**12, 2**24 // a.shape[1]))
    for i in range(0, len(a), step):
        for j in range(0, len(b), step):
            rows, cols = slice(i, i + step), slice(j, j + step)
            yield (rows, cols), (a[rows], b[cols], a_scales[rows], b_scales[:, cols])


def work(m: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    moved = (m + n) * (k + torch.float32.itemsize) + m * n * torch.bfloat16.itemsize
    return {"matrix_flops": 2 * m * n * k, "vector_flops": 2 * m * n, "bytes": moved}
