"""One token from each row of logits, drawn among the likeliest that make up `percent` of the whole.

Any way of drawing is right if its distribution is.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

SHAPE = {"rows": 4096, "vocab": 128256, "percent": 90}
CPU_SHAPE = {"rows": 64, "vocab": 8192}
DTYPES = ("fp32", "bf16", "fp16")
GRADIENTS = ()


def make_inputs(
    rows: int, vocab: int, percent: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, float]:
    if percent > 100:
        raise ValueError(f"percent={percent} is more than 100.")
    # Wide logits, so that few tokens hold most of the probability, as with a language model.
    return torch.randn(rows, vocab, dtype=dtype, device=device).mul_(4), percent / 100


def reference(logits: Tensor, p: float) -> Tensor:
    shares, tokens = logits.float().softmax(-1).sort(descending=True)
    kept = shares.masked_fill(shares.cumsum(-1) - shares >= p, 0)
    return tokens.gather(1, torch.multinomial(kept, 1))[:, 0]


def library(logits: Tensor, p: float) -> Tensor:
    # It sorts the narrow values, and takes one random number for each row.
    ordered, tokens = logits.sort(descending=True)
    sums = ordered.softmax(-1, dtype=torch.float32).cumsum(-1)
    last = torch.searchsorted(sums, torch.full_like(sums[:, :1], p)).clamp(max=sums.shape[1] - 1)
    point = sums.gather(1, last) * torch.rand(last.shape, device=logits.device)
    return tokens.gather(1, torch.searchsorted(sums, point))[:, 0]


def slices(logits: Tensor, p: float) -> Iterator[tuple[slice, tuple[Tensor, float]]]:
    step = max(1, 2**24 // logits.shape[1])
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        yield rows, (logits[rows], p)


def work(rows: int, vocab: int, percent: int, *, dtype: torch.dtype) -> dict[str, int]:
    # A softmax without its division. A kernel can reject draws, and need not sort.
    return {
        "vector_flops": 4 * rows * vocab,
        "bytes": rows * (vocab * dtype.itemsize + torch.int64.itemsize),
    }
