"""The cross-entropy loss of each row of logits against its target."""

from collections.abc import Iterator

import torch
from torch import Tensor

SHAPE = {"rows": 8192, "vocab": 128256}
CPU_SHAPE = {"rows": 256, "vocab": 32000}
DTYPES = ("fp64", "fp32", "bf16", "fp16")


def make_inputs(
    rows: int, vocab: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    logits = torch.randn(rows, vocab, dtype=dtype, device=device)
    return logits, torch.randint(vocab, (rows,), device=device)


def reference(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.nn.functional.cross_entropy(wide, targets, reduction="none").to(logits.dtype)


def library(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def slices(logits: Tensor, targets: Tensor) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
    step = max(1, 2**24 // logits.shape[1])
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        yield rows, (logits[rows], targets[rows])


def work(rows: int, vocab: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each logit: maximum, subtract, exponential, sum.
    return {
        "vector_flops": 4 * rows * vocab,
        "bytes": rows * ((vocab + 1) * dtype.itemsize + torch.int64.itemsize),
    }


def backward_work(rows: int, vocab: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each logit: subtract, exponential, scale.
    return {
        "vector_flops": 3 * rows * vocab,
        "bytes": rows * ((2 * vocab + 1) * dtype.itemsize + torch.int64.itemsize),
    }
