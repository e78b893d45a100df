"""One pass over each row, with a running maximum, where the standard path makes two."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _cross_entropy(logits, targets, out, vocab: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    wide: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    # Each run of 8 keeps its own maximum and sum, so threads need not talk within the loop.
    lanes = tl.arange(0, block // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    # Finite, so that a run without a logit adds 0 and not NaN.
    tops = tl.full([block // 8], -3e38, wide)
    sums = tl.zeros([block // 8], wide)
    for start in range(0, vocab, block):
        at = start + lanes
        values = tl.load(logits + row * vocab + at, at < vocab, -float("inf")).to(wide)
        higher = tl.maximum(tops, tl.max(values, 1))
        sums = sums * tl.exp(tops - higher) + tl.sum(tl.exp(values - higher[:, None]), 1)
        tops = higher
    top = tl.max(tops)
    picked = tl.load(logits + row * vocab + tl.load(targets + row)).to(wide)
    tl.store(out + row, tl.log(tl.sum(sums * tl.exp(tops - top))) + (top - picked))


def run(logits: Tensor, targets: Tensor, block: int = 8192, warps: int = 8) -> Tensor:
    rows, vocab = logits.shape
    out = torch.empty(rows, dtype=logits.dtype, device=logits.device)
    block = max(8, min(block, triton.next_power_of_2(vocab)))
    _cross_entropy[(rows,)](logits, targets, out, vocab, block, num_warps=warps)
    return out
