"""Causal attention whose scores are capped by tanh."""

import functools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SHAPE = {"batch": 2, "heads": 16, "seq": 4096, "dim": 128}
CPU_SHAPE = {"batch": 2, "heads": 4, "seq": 48, "dim": 16}
CAP = 30.0


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    q, k, v = (torch.randn(batch, heads, seq, dim, dtype=dtype) for _ in range(3))
    return q, k, v


def reference(q, k, v):
    scores = torch.matmul(q.float(), k.float().transpose(2, 3)) * 0.125
    scores = torch.tanh(scores / CAP) * CAP
    keep = torch.tril(torch.ones(q.size(2), k.size(2), device=q.device))
    scores = torch.where(keep == 1, scores, torch.finfo(scores.dtype).min)
    return torch.matmul(torch.softmax(scores, dim=-1).to(v.dtype), v)


@functools.cache
def _causal(seq):
    return create_block_mask(lambda b, h, i, j: i >= j, None, None, seq, seq)


def _cap(score, b, h, i, j):
    return torch.tanh(score / CAP) * CAP


def standard(q, k, v):
    return _flex(q, k, v, _cap, _causal(q.shape[2]), scale=0.125)


_flex = torch.compile(flex_attention)
