"""The k largest values of each row, in descending order, and their indices."""

from collections.abc import Iterator

import torch
from torch import Tensor

SHAPE = {"rows": 4096, "cols": 131072, "k": 50}
CPU_SHAPE = {"rows": 256, "cols": 32768}
DTYPES = ("fp64", "fp32", "bf16", "fp16")
GRADIENTS = ()  # which of two equal values gets the gradient is not defined


def make_inputs(
    rows: int, cols: int, k: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, int]:
    if k > cols:
        raise ValueError(f"k={k} is more than the {cols} columns.")
    return torch.randn(rows, cols, dtype=dtype, device=device), k


def reference(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = torch.topk(x.to(torch.promote_types(x.dtype, torch.float32)), k, dim=-1)
    return values.to(x.dtype), indices


def library(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return torch.topk(x, k, dim=-1)


def check(
    outputs: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], inputs: tuple[Tensor, int]
) -> str | None:
    """Among equal values any index is right, as long as none is used twice."""
    values, indices = outputs
    x, _ = inputs
    if not torch.equal(values, expected[0]):
        return "the values are not the largest ones in descending order"
    if indices.min() < 0 or indices.max() >= x.shape[1]:
        return "an index is out of range"
    if not torch.equal(x.gather(1, indices), values):
        return "an index does not point at its value"
    if (indices.sort(dim=1).values.diff(dim=1) == 0).any():
        return "an index is used twice"
    return None


def slices(x: Tensor, k: int) -> Iterator[tuple[slice, tuple[Tensor, int]]]:
    step = max(1, 2**24 // x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        yield rows, (x[rows], k)


def work(rows: int, cols: int, k: int, *, dtype: torch.dtype) -> dict[str, int]:
    # One comparison for each element.
    return {
        "vector_flops": rows * cols,
        "bytes": rows * ((cols + k) * dtype.itemsize + k * torch.int64.itemsize),
    }
