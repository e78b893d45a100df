"""Windowed attention with repeated key heads, and a learned sink for each head."""

import functools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SHAPE = {"batch": 2, "heads": 32, "kv_heads": 4, "seq": 4096, "dim": 64, "window": 512}
CPU_SHAPE = {"batch": 2, "heads": 4, "kv_heads": 2, "seq": 48, "dim": 16, "window": 8}


def make_inputs(batch, heads, kv_heads, seq, dim, window, *, dtype, device):
    q, k, v = (torch.randn(batch, n, seq, dim, dtype=dtype) for n in (heads, kv_heads, kv_heads))
    return q, k, v, torch.randn(heads), window


def _repeated(x, times):
    batch, heads, seq, dim = x.shape
    return x[:, :, None].expand(batch, heads, times, seq, dim).reshape(batch, -1, seq, dim)


def reference(q, k, v, sinks, window):
    batch, heads, seq, dim = q.shape
    k, v = (_repeated(each, heads // each.shape[1]).float() for each in (k, v))
    mask = torch.triu(q.new_full((seq, seq), -float("inf")), diagonal=1)
    mask += torch.tril(q.new_full((seq, seq), -float("inf")), diagonal=-window)
    logits = q.float() @ k.transpose(2, 3) * dim**-0.5 + mask
    both = torch.cat([logits, sinks.reshape(1, -1, 1, 1).expand(batch, -1, seq, -1)], dim=-1)
    both = both - both.max(dim=-1, keepdim=True).values
    return (torch.softmax(both, dim=-1)[..., :-1] @ v).to(q.dtype)


@functools.cache
def _band(seq, window):
    return create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < window), None, None, seq, seq)


@torch.compile
def _flex(q, k, v, sinks, mask):
    out, lse = flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_lse=True)
    return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype)


def standard(q, k, v, sinks, window):
    return _flex(q, k, v, sinks, _band(q.shape[2], window))
