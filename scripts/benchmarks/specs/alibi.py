"""Causal attention with a bias that grows with distance, at a slope for each head."""

import functools
import math

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SHAPE = {"batch": 2, "heads": 16, "seq": 4096, "dim": 128}
CPU_SHAPE = {"batch": 2, "heads": 4, "seq": 48, "dim": 16}


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    q, k, v = (torch.randn(batch, heads, seq, dim, dtype=dtype) for _ in range(3))
    return q, k, v, 2 ** -torch.linspace(0.5, 8, heads)


def reference(q, k, v, slopes):
    n = q.shape[-2]
    positions = torch.arange(n, device=q.device)
    distance = positions.unsqueeze(0) - positions.unsqueeze(1)
    bias = slopes.view(1, -1, 1, 1) * distance
    scores = torch.einsum("bhid,bhjd->bhij", q.float(), k.float()) / math.sqrt(q.shape[-1]) + bias
    scores.masked_fill_(distance > 0, -1e9)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v.float()).type_as(q)


@functools.cache
def _causal(seq):
    return create_block_mask(lambda b, h, i, j: i >= j, None, None, seq, seq)


@torch.compile
def _flex(q, k, v, slopes, mask):
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask)


def standard(q, k, v, slopes):
    return _flex(q, k, v, slopes, _causal(q.shape[2]))
