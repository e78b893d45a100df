"""Triton kernels that do nothing but move memory, or take exponentials."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

# Elements and warps for each program. The fastest of them sets a ceiling.
_READ_LAUNCHES = ((8192, 8), (16384, 8))
_STORE_LAUNCHES = ((1024, 4),)


@triton.jit
def _read(source, sums, block: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tl.store(sums + program, tl.sum(tl.load(source + program * block + tl.arange(0, block))))


@triton.jit
def _write(target, block: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    # Varied values, since some memory systems compress constant ones.
    tl.store(target + offsets, offsets.to(tl.float32))


@triton.jit
def _copy(source, target, block: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(target + offsets, tl.load(source + offsets))


@triton.jit
def _exponentials(target, rounds, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = offsets.to(tl.float32) * 1e-9
    for _ in range(rounds):
        values = tl.exp2(-tl.exp2(-tl.exp2(-tl.exp2(-values))))
    tl.store(target + offsets, values)


def exponentials(device: torch.device, processors: int) -> tuple[int, Callable[[], Any]]:
    """Returns a call that takes exponentials and nothing else, and how many it takes."""
    programs, block, rounds = 32 * processors, 1024, 128
    target = torch.empty(programs * block, dtype=torch.float32, device=device)
    return 4 * rounds * len(target), lambda: _exponentials[(programs,)](target, rounds, block)


def triton_copies(source: torch.Tensor, target: torch.Tensor) -> list[Callable[[], Any]]:
    """Returns the copies whose blocks divide these fp32 vectors."""
    return [
        functools.partial(_copy[(len(source) // block,)], source, target, block, num_warps=warps)
        for block, warps in _STORE_LAUNCHES
        if not len(source) % block
    ]


def triton_calls(source: torch.Tensor, target: torch.Tensor) -> dict[str, list[Callable[[], Any]]]:
    """Returns calls that read, write and copy memory.

    Both tensors are fp32 vectors of a whole number of mebibytes. A read leaves its sums in
    `target`.
    """

    def calls(kernel: Any, launches: Any, *tensors: torch.Tensor) -> list[Callable[[], Any]]:
        return [
            functools.partial(kernel[(len(source) // block,)], *tensors, block, num_warps=warps)
            for block, warps in launches
        ]

    return {
        "read": calls(_read, _READ_LAUNCHES, source, target),
        "write": calls(_write, _STORE_LAUNCHES, target),
        "copy": triton_copies(source, target),
    }
