"""Causal attention within each of the documents that are packed into a sequence."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SHAPE = {"batch": 2, "heads": 16, "seq": 4096, "dim": 128}
CPU_SHAPE = {"batch": 2, "heads": 4, "seq": 48, "dim": 16}


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    q, k, v = (torch.randn(batch, heads, seq, dim, dtype=dtype) for _ in range(3))
    return q, k, v, torch.randint(6, (batch, seq)).sort().values


def reference(q, k, v, document):
    same = document[:, :, None] == document[:, None, :]
    allowed = same & torch.ones_like(same).tril()
    return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed.unsqueeze(1))


_block_mask, _flex = torch.compile(create_block_mask), torch.compile(flex_attention)


def standard(q, k, v, document):
    def allowed(b, h, i, j):
        return (document[b, i] == document[b, j]) & (i >= j)

    return _flex(q, k, v, block_mask=_block_mask(allowed, len(q), None, q.shape[2], q.shape[2]))
