"""A language model's head and the loss of each row. The logits need never be stored."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"rows": 4096, "hidden": 2048, "vocab": 32768}
CPU_SHAPE = {"rows": 256, "hidden": 512, "vocab": 8192}
DTYPES = ("fp64", "fp32", "bf16", "fp16")


def make_inputs(
    rows: int, hidden: int, vocab: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(rows, hidden, dtype=dtype, device=device)
    weight = torch.randn(vocab, hidden, dtype=dtype, device=device).mul_(hidden**-0.5)
    return x, weight, torch.randint(vocab, (rows,), device=device)


def reference(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return library(x.to(wide), weight.to(wide), targets).to(x.dtype)


def library(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), targets, reduction="none")


def slices(x: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**24 // len(weight))
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        yield rows, (x[rows], weight, targets[rows])


def work(rows: int, hidden: int, vocab: int, *, dtype: torch.dtype) -> dict[str, int]:
    return {
        "matrix_flops": 2 * rows * hidden * vocab,
        "vector_flops": 4 * rows * vocab,
        "bytes": ((rows + vocab) * hidden + rows) * dtype.itemsize + rows * torch.int64.itemsize,
    }


def backward_work(rows: int, hidden: int, vocab: int, *, dtype: torch.dtype) -> dict[str, int]:
    # The two products that are left once the logits are known.
    moved = (2 * (rows + vocab) * hidden + rows) * dtype.itemsize + rows * torch.int64.itemsize
    return {
        "matrix_flops": 4 * rows * hidden * vocab,
        "vector_flops": 3 * rows * vocab,
        "bytes": moved,
    }
