"""A library's kernels in plain torch, written from each operation's definition."""

import torch
import torch.nn.functional as F

from harness.engine.graph.patterns._operation import OperationKernel


def rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def with_residual(norm):
    return lambda x, residual, *rest: (norm(x + residual, *rest), x + residual)


def rotary(x, cos, sin, is_interleaved):
    a, b = (x[..., ::2], x[..., 1::2]) if is_interleaved else x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    halves = a * cos - b * sin, b * cos + a * sin
    return torch.stack(halves, -1).flatten(-2) if is_interleaved else torch.cat(halves, -1)


CALLS = {
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "add_rms_norm": with_residual(rms_norm),
    "add_layer_norm": with_residual(layer_norm),
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "reglu": lambda gate, up: F.relu(gate) * up,
    "geglu": lambda gate, up, form: F.gelu(gate, approximate=form) * up,
    "cross_entropy": lambda x, y, how: F.cross_entropy(x, y, reduction=how),
    "linear_cross_entropy": lambda x, w, y, how: F.cross_entropy(x @ w.T, y, reduction=how),
    "rotary": rotary,
}
KERNELS = {kind: OperationKernel(call) for kind, call in CALLS.items()}
