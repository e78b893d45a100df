"""A softmax in Triton that holds a whole row at once, and so is fast only on short rows.

harness task=softmax task.shape.rows=32 task.shape.cols=1000 candidate=examples/kernels/softmax.py
"""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_rows(x, y, cols, BLOCK: tl.constexpr):
    start, at = tl.program_id(0).to(tl.int64) * cols, tl.arange(0, BLOCK)
    row = tl.load(x + start + at, at < cols, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + start + at, powers / tl.sum(powers), at < cols)


def run(x):
    """Takes the task's inputs, and returns its outputs."""
    y = torch.empty_like(x)
    rows, cols = x.shape
    softmax_rows[(rows,)](x, y, cols, BLOCK=triton.next_power_of_2(cols))
    return y
