"""Self-attention between its two projections, all specified in fp32."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = {"batch": 4, "seq": 2048, "heads": 16, "dim": 128}
CPU_SHAPE = {"batch": 2, "seq": 24, "heads": 3, "dim": 16}


def make_inputs(batch, seq, heads, dim, *, dtype, device):
    width = heads * dim
    w_in, w_out = (torch.randn(n * width, width, dtype=dtype) / width**0.5 for n in (3, 1))
    x, bias = torch.randn(batch, seq, width, dtype=dtype), torch.randn(width, dtype=dtype)
    return x, w_in, w_out, bias, heads


def reference(x, w_in, w_out, bias, heads):
    batch, seq, width = x.shape
    parts = (x.float() @ w_in.float().t()).split(width, dim=2)
    q, k, v = (each.view(batch, seq, heads, -1).transpose(1, 2) for each in parts)
    att = (q @ k.transpose(-2, -1)) * (1.0 / k.size(-1) ** 0.5)
    att = att.masked_fill(torch.tril(torch.ones(seq, seq, device=x.device)) == 0, float("-inf"))
    y = (F.softmax(att, dim=-1) @ v).transpose(1, 2).contiguous().view(batch, seq, width)
    return (y @ w_out.float().t() + bias.float()).to(x.dtype)


def standard(x, w_in, w_out, bias, heads):
    q, k, v = F.linear(x, w_in).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.linear(y.transpose(1, 2).flatten(2), w_out, bias)
