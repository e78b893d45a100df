"""The rows of a table that some tokens name.

No row is named twice until all have been, so the bytes do not depend on the seed.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"tokens": 65536, "vocab": 128256, "hidden": 4096}
CPU_SHAPE = {"tokens": 8192, "vocab": 16384, "hidden": 1024}
DTYPES = ("fp64", "fp32", "bf16", "fp16")


def make_inputs(
    tokens: int, vocab: int, hidden: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    table = torch.randn(vocab, hidden, dtype=dtype, device=device)
    return table, torch.randperm(max(tokens, vocab), device=device)[:tokens] % vocab


def reference(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids]


def library(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table)


def slices(table: Tensor, ids: Tensor) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**24 // table.shape[1])
    for start in range(0, len(ids), step):
        some = slice(start, start + step)
        rows = table[ids[some]]  # so that the whole table is never widened
        yield some, (rows, torch.arange(len(rows), device=ids.device))


def work(tokens: int, vocab: int, hidden: int, *, dtype: torch.dtype) -> dict[str, int]:
    rows = min(tokens, vocab) + tokens
    return {"bytes": rows * hidden * dtype.itemsize + tokens * torch.int64.itemsize}


def backward_work(tokens: int, vocab: int, hidden: int, *, dtype: torch.dtype) -> dict[str, int]:
    # The table's gradient is dense.
    return {"bytes": (tokens + vocab) * hidden * dtype.itemsize + tokens * torch.int64.itemsize}
