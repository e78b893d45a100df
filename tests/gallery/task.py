"""A long fp32 sum of positive values, in which ordinary rounding errors cancel."""

import torch

SHAPE = {"size": 64, "depth": 4096}
DTYPE = "fp32"


def make_inputs(size, depth, *, dtype, device):
    return torch.rand(size, depth, dtype=dtype), torch.rand(depth, size, dtype=dtype)


def reference(a, b):
    return a @ b


def work(size, depth, *, dtype):
    return {"matrix_flops": 2 * size * size * depth, "bytes": 4 * size * (2 * depth + size)}
