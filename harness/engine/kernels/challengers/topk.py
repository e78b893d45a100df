"""Reads each row once for the maxima of its chunks, and then only the most promising chunks.

The k largest values lie in the k chunks with the largest maxima, and within those in the k best
groups. So three small selections replace a large one. It assumes that there is no NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUP = 8
_LARGEST_K = 256


@triton.jit
def _maxima(x, out, cols: tl.constexpr, chunk: tl.constexpr, chunks: tl.constexpr, n: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    row = program // (chunks // n)
    own = (program % (chunks // n)).to(tl.int32) * n + tl.arange(0, n)
    at = own[:, None] * chunk + tl.arange(0, chunk)[None, :]
    values = tl.load(x + row * cols + at, at < cols, -float("inf")).to(tl.float32)
    tl.store(out + row * chunks + own, tl.max(values, 1))


@triton.jit
def _best(values, real, places, keep: tl.constexpr, narrow: tl.constexpr):
    """The places of the largest values. Each is packed below its value, so one sort moves both."""
    bits = values.to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    ordered = tl.where(real, ordered, -0x7FFFFFFF - 1)
    # The lower half of a bf16 value's fp32 form is free.
    if narrow:
        return tl.topk(ordered >> 16 << 16 | places, keep) & 0xFFFF
    return tl.topk(ordered.to(tl.int64) << 32 | places, keep).to(tl.int32)


@triton.jit
def _select(
    x,
    maxima,
    out_values,
    out_indices,
    cols: tl.constexpr,
    k: tl.constexpr,
    keep: tl.constexpr,
    chunk: tl.constexpr,
    chunks: tl.constexpr,
    group: tl.constexpr,
    narrow: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    x += row * cols
    every = tl.arange(0, chunks)
    best = _best(tl.load(maxima + row * chunks + every), every * chunk < cols, every, keep, narrow)

    within = tl.arange(0, chunk // group)
    groups = tl.reshape(best[:, None] * (chunk // group) + within[None, :], [keep * chunk // group])
    at = groups[:, None] * group + tl.arange(0, group)[None, :]
    tops = tl.max(tl.load(x + at, at < cols, -float("inf")).to(tl.float32), 1)
    best = _best(tops, groups * group < cols, groups, keep, narrow)

    near = tl.reshape(best[:, None] * group + tl.arange(0, group)[None, :], [keep * group])
    values = tl.load(x + near, near < cols, -float("inf")).to(tl.float32)
    places = _best(values, near < cols, tl.arange(0, keep * group), keep, narrow)
    indices = tl.gather(best, places // group, 0) * group + places % group

    rank = tl.arange(0, keep)
    tl.store(out_indices + row * k + rank, indices, rank < k)
    tl.store(out_values + row * k + rank, tl.load(x + indices, rank < k), rank < k)


def run(x: Tensor, k: int, chunk: int = 128, warps: int = 2) -> tuple[Tensor, Tensor]:
    rows, cols = x.shape
    if k > _LARGEST_K or x.dtype == torch.float64:
        raise ValueError(f"this kernel takes k up to {_LARGEST_K}, and no fp64")
    keep = max(2, triton.next_power_of_2(k))
    chunks = max(2 * keep, triton.next_power_of_2(triton.cdiv(cols, chunk)))
    at_once = min(chunks, 8192 // chunk)
    maxima = torch.empty(rows, chunks, dtype=torch.float32, device=x.device)
    _maxima[(rows * chunks // at_once,)](x, maxima, cols, chunk, chunks, at_once, num_warps=4)

    values = torch.empty(rows, k, dtype=x.dtype, device=x.device)
    indices = torch.empty(rows, k, dtype=torch.int64, device=x.device)
    narrow = x.dtype == torch.bfloat16 and chunks * chunk // _GROUP <= 2**16
    sizes = cols, k, keep, chunk, chunks, _GROUP, narrow
    _select[(rows,)](x, maxima, values, indices, *sizes, num_warps=warps)
    return values, indices
