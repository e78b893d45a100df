"""An fp8 product, written as people specify it: dequantise, then multiply."""

import torch

SHAPE = {"m": 8192, "n": 8192, "k": 4096}
CPU_SHAPE = {"m": 32, "n": 48, "k": 64}


def make_inputs(m, n, k, *, dtype, device):
    a, b = (torch.randn(r, k, device=device).to(torch.float8_e4m3fn) for r in (m, n))
    return a, b, torch.rand(m, 1, device=device) + 0.5, torch.rand(n, 1, device=device) + 0.5


def reference(a, b, a_scale, b_scale):
    return ((a.float() * a_scale) @ (b.float() * b_scale).T).bfloat16()


def standard(a, b, a_scale, b_scale):
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16)
