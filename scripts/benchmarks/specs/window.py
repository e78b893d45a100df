"""Causal attention over a sliding window."""

import functools

import torch

SHAPE = {"batch": 4, "heads": 16, "seq": 4096, "dim": 128}
CPU_SHAPE = {"batch": 1, "heads": 2, "seq": 1280, "dim": 16}
WINDOW = 1024


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    return tuple(torch.randn(batch, heads, seq, dim, dtype=dtype, device=device) for _ in range(3))


def reference(q, k, v):
    i = torch.arange(q.shape[2], device=q.device)
    back = i[:, None] - i[None, :]
    s = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    return (s.masked_fill((back < 0) | (back >= WINDOW), -torch.inf).softmax(-1) @ v.float()).to(
        q.dtype
    )


@functools.cache
def _flex(seq):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < WINDOW), None, None, seq, seq)
    return functools.partial(torch.compile(flex_attention), block_mask=mask)


def standard(q, k, v):
    return _flex(q.shape[2])(q, k, v)
