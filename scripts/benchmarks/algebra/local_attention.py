"""Causal attention within a block and the one before it, as in lucidrains/local-attention."""

import functools

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SHAPE = {"batch": 4, "heads": 16, "seq": 8192, "dim": 64}
CPU_SHAPE = {"batch": 1, "heads": 2, "seq": 1024, "dim": 16}
WINDOW, PADDING = 256, -1


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    return tuple(torch.randn(batch, heads, seq, dim, dtype=dtype, device=device) for _ in range(3))


def _after_previous(blocks):
    """Puts the previous block before each block. The first gets padding."""
    padded = F.pad(blocks, (0, 0) * (blocks.dim() - 2) + (1, 0), value=PADDING)
    return torch.cat((padded[:, :-1], padded[:, 1:]), dim=2)


def reference(q, k, v):
    shape, (seq, dim) = q.shape, q.shape[2:]
    q, k, v = (each.reshape(-1, seq // WINDOW, WINDOW, dim) for each in (q, k, v))
    places = torch.arange(seq, device=q.device).reshape(1, -1, WINDOW)
    of_query, of_key = places.unsqueeze(-1), _after_previous(places).unsqueeze(-2)
    scores = torch.einsum("bwid,bwjd->bwij", q, _after_previous(k)) * dim**-0.5
    lowest = -torch.finfo(scores.dtype).max
    scores = scores.masked_fill(of_query < of_key, lowest).masked_fill(of_key == PADDING, lowest)
    out = torch.einsum("bwij,bwjd->bwid", scores.softmax(dim=-1), _after_previous(v))
    return out.reshape(shape)


@functools.cache
def _flex(seq, device):
    def sees(b, h, i, j):
        return (i >= j) & (i // WINDOW - j // WINDOW <= 1)

    mask = create_block_mask(sees, None, None, seq, seq, device=device)
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def standard(q, k, v):
    return _flex(q.shape[2], q.device)(q, k, v)
