"""A linear layer of int8 activations and weights, with a scale for each row of both."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 8, "seq": 1024, "hidden": 4096, "out": 8192}
CPU_SHAPE = {"batch": 2, "seq": 16, "hidden": 64, "out": 32}


def make_inputs(batch, seq, hidden, out, *, dtype, device):
    x = torch.randint(-127, 128, (batch, seq, hidden), dtype=torch.int8)
    w = torch.randint(-127, 128, (out, hidden), dtype=torch.int8)
    return x, torch.rand(batch, seq) / 99, w, torch.rand(out) / 99, torch.randn(out, dtype=dtype)


def reference(x, x_scale, w, w_scale, bias):
    activations = x.to(torch.float32) * x_scale.unsqueeze(-1)
    return F.linear(activations, w.to(torch.float32) * w_scale[:, None], bias.float()).to(
        bias.dtype
    )


@torch.compile
def standard(x, x_scale, w, w_scale, bias):
    sums = torch._int_mm(x.flatten(0, 1), w.T).unflatten(0, x.shape[:2])
    return (sums * x_scale[..., None] * w_scale + bias).to(bias.dtype)
