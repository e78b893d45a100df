"""StyleGAN2's modulated convolution, as rosinality/stylegan2-pytorch and BasicSR write it."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 32, "channels": 512, "side": 32}
CPU_SHAPE = {"batch": 4, "channels": 32, "side": 16}
EPS = 1e-8


def make_inputs(batch, channels, side, *, dtype, device):
    x = torch.randn(batch, channels, side, side, dtype=dtype, device=device)
    style = 1 + torch.randn(batch, channels, dtype=dtype, device=device) / 2
    return x, style, torch.randn(channels, channels, 3, 3, dtype=dtype, device=device)


def reference(x, style, weight):
    batch, channels, height, width = x.shape
    filters = (channels * 9) ** -0.5 * weight.unsqueeze(0) * style.view(batch, 1, channels, 1, 1)
    norms = torch.rsqrt(filters.pow(2).sum([2, 3, 4]) + EPS)
    filters = (filters * norms.view(batch, -1, 1, 1, 1)).view(-1, channels, 3, 3)
    y = F.conv2d(x.view(1, batch * channels, height, width), filters, padding=1, groups=batch)
    return y.view(batch, -1, height, width)


@torch.compile(dynamic=False)
def _fast(x, style, weight):
    # The style scales the input and the norm scales the output, so all samples share the filters.
    style = style.float() * (x.shape[1] * 9) ** -0.5
    squares = (style.square()[:, None] * weight.float().square().sum((2, 3))).sum(-1)
    styled = (x * style[..., None, None]).to(x.dtype)
    operands = (each.contiguous(memory_format=torch.channels_last) for each in (styled, weight))
    y = F.conv2d(*operands, padding=1) * (squares + EPS).rsqrt()[..., None, None]
    return y.to(x.dtype).contiguous()


def standard(*inputs):
    return _fast(*inputs)
