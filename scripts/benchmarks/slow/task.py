"""Five small jobs, for kernels with one planted fault each."""

import torch

SHAPE = {"op": "scale", "rows": 8192, "cols": 8192}
DTYPE = "fp32"
DEGREE = 32


def make_inputs(op, rows, cols, *, dtype, device):
    if op == "gemm":
        a, b = (torch.randn(rows, cols, dtype=torch.float16, device=device) for _ in range(2))
        return op, a, b
    make = torch.rand if op == "series" else torch.randn
    return op, make(rows, cols, dtype=dtype, device=device)


def reference(op, x, other=None):
    if op == "gemm":
        return x @ other
    if op == "series":
        total = torch.zeros_like(x)
        for power in range(DEGREE, 0, -1):
            total = (total + 1 / power) * x
        return total
    if op == "transpose":
        return x.T.contiguous()
    return x.softmax(-1) if op == "softmax" else 2 * x
