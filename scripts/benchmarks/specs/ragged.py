"""Causal attention over sequences of different lengths, packed end to end."""

import itertools

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

SHAPE = {"sequences": 16, "mean": 1024, "heads": 16, "dim": 128}
CPU_SHAPE = {"sequences": 4, "mean": 12, "heads": 2, "dim": 16}


def make_inputs(sequences, mean, heads, dim, *, dtype, device):
    total = sequences * mean
    cuts = (torch.randperm(total - 1)[: sequences - 1] + 1).sort().values
    starts = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), total)]).int()
    return torch.randn(total, 3, heads, dim, dtype=dtype), starts


def reference(qkv, starts):
    outputs = []
    for start, end in itertools.pairwise(starts.tolist()):
        q, k, v = qkv[start:end].permute(1, 2, 0, 3).float()
        outputs.append(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1))
    return torch.cat(outputs).to(qkv.dtype)


def standard(qkv, starts):
    longest = int(starts.diff().max())
    return varlen_attn(*qkv.unbind(1), starts, starts, longest, longest, window_size=(-1, 0))
