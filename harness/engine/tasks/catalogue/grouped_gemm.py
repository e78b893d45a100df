"""A mixture of experts' GEMM: each run of tokens times its own expert's n×k weights.

The tokens are sorted by expert. The busiest expert has three times as many as the idlest. The
runs' ends come twice: as a tensor for kernels, and as numbers for a compiler.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

SHAPE = {"tokens": 16384, "experts": 8, "n": 4096, "k": 2048}
CPU_SHAPE = {"tokens": 2048, "n": 512, "k": 512}
DTYPES = ("fp32", "bf16", "fp16")


def make_inputs(
    tokens: int, experts: int, n: int, k: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    if tokens < 2 * experts:
        raise ValueError(f"tokens={tokens} must be at least twice experts={experts}.")
    shares = [(e + 1) / experts * (1 + e / max(1, experts - 1)) / 2 for e in range(experts - 1)]
    ends = (*(int(tokens * share) for share in shares), tokens)
    x = torch.randn(tokens, k, dtype=dtype, device=device)
    weights = torch.randn(experts, n, k, dtype=dtype, device=device)
    return x, weights, torch.tensor(ends, dtype=torch.int32, device=device), ends


def reference(x: Tensor, weights: Tensor, offsets: Tensor, ends: tuple[int, ...]) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    runs = x.split([end - start for start, end in zip((0, *ends), ends, strict=False)])
    pairs = zip(runs, weights.unbind(), strict=True)
    return torch.cat([(run.to(wide) @ own.to(wide).T).to(x.dtype) for run, own in pairs])


def library(x: Tensor, weights: Tensor, offsets: Tensor, ends: tuple[int, ...]) -> Tensor:
    return torch._grouped_mm(x, weights.mT, offsets)


def slices(
    x: Tensor, weights: Tensor, offsets: Tensor, ends: tuple[int, ...]
) -> Iterator[tuple[slice, Any]]:
    for expert, (start, end) in enumerate(pairwise((0, *ends))):
        yield slice(start, end), (x[start:end], weights[expert, None], offsets, (end - start,))


def work(tokens: int, experts: int, n: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    moved = (tokens * (k + n) + experts * n * k) * dtype.itemsize
    return {"matrix_flops": 2 * tokens * n * k, "bytes": moved}


def backward_work(
    tokens: int, experts: int, n: int, k: int, *, dtype: torch.dtype
) -> dict[str, int]:
    moved = (tokens * (2 * k + n) + 2 * experts * n * k) * dtype.itemsize
    return {"matrix_flops": 4 * tokens * n * k, "bytes": moved}
