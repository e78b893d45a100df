"""A Triton kernel for each limit, named for the fault that is planted in it."""

import torch
import triton
import triton.language as tl


@triton.jit
def _scale(x, y, size, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y + at, 2 * tl.load(x + at))


def small_grid(_, x):
    _scale[(16,)](x, y := torch.empty_like(x), x.numel(), BLOCK=8192, num_warps=16)
    return y


@triton.jit
def _whole_row(x, y, COLS: tl.constexpr):
    at = tl.program_id(0) * COLS + tl.arange(0, COLS)
    row = tl.load(x + at)
    row = tl.exp(row - tl.max(row))
    tl.store(y + at, row / tl.sum(row))


def spills(_, x):
    _whole_row[(len(x),)](x, y := torch.empty_like(x), COLS=x.shape[1], num_warps=2)
    return y


@triton.jit
def _down_a_column(x, y, size, BLOCK: tl.constexpr):
    along = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.program_id(1)
    tl.store(y + column * size + along, tl.load(x + along * size + column))


def uncoalesced(_, x):
    _down_a_column[(len(x) // 1024, len(x))](x, y := torch.empty_like(x), len(x), BLOCK=1024)
    return y


@triton.jit
def _three_passes(x, y, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    tops, sums = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        tops = tl.maximum(tops, tl.load(x + at + start))
    top = tl.max(tops)
    for start in range(0, cols, BLOCK):
        sums += tl.exp(tl.load(x + at + start) - top)
    scale = 1 / tl.sum(sums)
    for start in range(0, cols, BLOCK):
        tl.store(y + at + start, tl.exp(tl.load(x + at + start) - top) * scale)


def rereads(_, x):
    _three_passes[(len(x),)](x, y := torch.empty_like(x), x.shape[1], BLOCK=4096, num_warps=8)
    return y


@triton.jit
def _gathered_tile(x, y, size, TILE: tl.constexpr):
    flat = tl.arange(0, TILE * TILE)
    within = flat // TILE * size + flat % TILE
    down, across = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    tile = tl.load(x + down * size + across + within)
    turned = tl.gather(tile, flat % TILE * TILE + flat // TILE, 0)
    tl.store(y + across * size + down + within, turned)


def bank_conflicts(_, x):
    tiles = len(x) // 128
    _gathered_tile[(tiles, tiles)](x, y := torch.empty_like(x), len(x), TILE=128, num_warps=16)
    return y


@triton.jit
def _gemm(a, b, c, size, TILE: tl.constexpr, DEPTH: tl.constexpr, WIDE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, size, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * size + inner[None, :])
        right = tl.load(b + inner[:, None] * size + cols)
        if WIDE:
            total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
        else:
            total = tl.dot(left, right, total)
    tl.store(c + rows * size + cols, total.to(tl.float16))


def low_occupancy(_, a, b):
    grid, c = (len(a) // 32,) * 2, torch.empty_like(a)
    _gemm[grid](a, b, c, len(a), TILE=32, DEPTH=128, WIDE=False, num_warps=1, num_stages=12)
    return c


def no_tensor_cores(_, a, b):
    grid, c = (len(a) // 64,) * 2, torch.empty_like(a)
    _gemm[grid](a, b, c, len(a), TILE=64, DEPTH=16, WIDE=True, num_warps=4)
    return c


@triton.jit
def _powers(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    log, total = tl.log2(tl.load(x + at)), tl.zeros([BLOCK], tl.float32)
    for power in tl.static_range(1, 33):
        total += tl.exp2(power * log) * (1 / power)
    tl.store(y + at, total)


def special_functions(_, x):
    _powers[(x.numel() // 1024,)](x, y := torch.empty_like(x), BLOCK=1024)
    return y
