"""Reads each row once, even one that is too long for a program's registers.

Several programs then share the row. Each keeps its piece, posts that piece's maximum and sum, and
waits for those of the others.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _shared_rows(
    x,
    out,
    board,
    cols: tl.constexpr,
    block: tl.constexpr,
    pieces: tl.constexpr,
    seats: tl.constexpr,
):
    # Pieces are dealt in the order in which programs start, so none waits for one that cannot.
    ticket = tl.atomic_add(board, 1, sem="relaxed")
    row, at = ticket // pieces, (ticket % pieces).to(tl.int32) * block + tl.arange(0, block)
    values = tl.load(x + row * cols + at, at < cols, -float("inf")).to(tl.float32)
    top = tl.maximum(tl.max(values), -3e38)
    powers = tl.exp(values - top)
    # One word holds both, so it needs no fence. The lowest bit says that it has been posted.
    total = tl.sum(powers).to(tl.uint32, bitcast=True).to(tl.int64) | 1
    post = top.to(tl.int32, bitcast=True).to(tl.int64) << 32 | total
    tl.atomic_xchg(board + 1 + ticket, post, sem="relaxed")

    seat = tl.arange(0, seats)
    others = board + 1 + row * pieces + tl.minimum(seat, pieces - 1)
    posts = tl.load(others, volatile=True)
    while tl.min(posts & 1) == 0:
        posts = tl.load(others, volatile=True)
    tops = (posts >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    sums = tl.where(seat < pieces, posts.to(tl.int32).to(tl.float32, bitcast=True), 0)
    highest = tl.max(tops)
    scale = tl.exp(top - highest) / tl.sum(sums * tl.exp(tops - highest))
    tl.store(out + row * cols + at, powers * scale, at < cols)


@triton.jit
def _own_rows(x, out, cols: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * cols
    lanes = tl.arange(0, block)
    wide: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    first = tl.load(x + row + lanes, lanes < cols, -float("inf")).to(wide)
    top = tl.maximum(tl.max(first), -3e38)
    total = tl.sum(tl.exp(first - top))
    for start in range(block, cols, block):
        values = tl.load(x + row + start + lanes, start + lanes < cols, -float("inf")).to(wide)
        higher = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
    tl.store(out + row + lanes, tl.exp(first - top) * (1 / total), lanes < cols)
    for start in range(block, cols, block):
        at = start + lanes
        values = tl.load(x + row + at, at < cols).to(wide)
        tl.store(out + row + at, tl.exp(values - top) * (1 / total), at < cols)


def run(x: Tensor, block: int = 8192, warps: int = 4) -> Tensor:
    rows, cols = x.shape
    out = torch.empty_like(x)
    block = min(block, triton.next_power_of_2(cols))
    pieces = triton.cdiv(cols, block)
    # A row's programs must all run at once, and the interpreter runs one at a time.
    if x.is_cuda and 1 < pieces <= 32 and x.dtype != torch.float64:
        board = torch.zeros(1 + rows * pieces, dtype=torch.int64, device=x.device)
        seats = triton.next_power_of_2(pieces)
        _shared_rows[(rows * pieces,)](x, out, board, cols, block, pieces, seats, num_warps=warps)
    else:
        _own_rows[(rows,)](x, out, cols, block, num_warps=warps)
    return out
