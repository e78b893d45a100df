"""One program for each row, which it holds in registers. A longer row is read twice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

EPS = 1e-6
_LARGEST_BLOCK = 16384


@triton.jit
def _rmsnorm(x, weight, out, cols: tl.constexpr, eps: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * cols
    lanes = tl.arange(0, block)
    wide: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    first = tl.load(x + row + lanes, lanes < cols, 0).to(wide)
    squares = first * first
    for start in range(block, cols, block):
        values = tl.load(x + row + start + lanes, start + lanes < cols, 0).to(wide)
        squares += values * values
    scale = 1 / tl.sqrt(tl.sum(squares) / cols + tl.full([], eps, wide))
    gains = tl.load(weight + lanes, lanes < cols).to(wide)
    tl.store(out + row + lanes, first * scale * gains, lanes < cols)
    for start in range(block, cols, block):
        at = start + lanes
        values = tl.load(x + row + at, at < cols).to(wide)
        tl.store(
            out + row + at, values * scale * tl.load(weight + at, at < cols).to(wide), at < cols
        )


def run(x: Tensor, weight: Tensor, warps: int | None = None) -> Tensor:
    rows, cols = x.shape
    out = torch.empty_like(x)
    block = min(triton.next_power_of_2(cols), _LARGEST_BLOCK)
    _rmsnorm[(rows,)](x, weight, out, cols, EPS, block, num_warps=warps or max(1, block // 2048))
    return out
