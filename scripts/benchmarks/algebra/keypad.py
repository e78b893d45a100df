"""Grouped attention over a padded batch, with einops, in the manner of flash-attention's tests."""

import math

import torch
from einops import rearrange, repeat
from torch.nn.attention.flex_attention import BlockMask, flex_attention

SHAPE = {"batch": 16, "seq": 2048, "heads": 16, "dim": 128}
CPU_SHAPE = {"batch": 3, "seq": 256, "heads": 4, "dim": 32}
BLOCK = 128


def make_inputs(batch, seq, heads, dim, *, dtype, device):
    q, k, v = (
        torch.randn(batch, seq, n, dim, dtype=dtype, device=device)
        for n in (heads, heads // 4, heads // 4)
    )
    lengths = torch.linspace(seq / 4, seq, batch, device=device).long()[
        torch.randperm(batch, device=device)
    ]
    return q, k, v, torch.arange(seq, device=device) < lengths[:, None]


def reference(q, k, v, padding_mask):
    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    k, v = (repeat(t.float(), "b j h d -> b j (h g) d", g=group) for t in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.float() / math.sqrt(q.shape[-1]), k)
    scores.masked_fill_(rearrange(~padding_mask, "b j -> b 1 1 j"), -math.inf)
    weights = scores.softmax(dim=-1).masked_fill(rearrange(~padding_mask, "b i -> b 1 i 1"), 0.0)
    out = torch.einsum("bhij,bjhd->bihd", weights, v)
    out.masked_fill_(rearrange(~padding_mask, "b i -> b i 1 1"), 0.0)
    return out.to(dtype)


def _listed(blocks):
    blocks = blocks[:, None].int()
    return blocks.sum(-1).int().contiguous(), blocks.argsort(
        dim=-1, descending=True, stable=True
    ).int().contiguous()


@torch.compile(dynamic=False)
def _blocks(live):
    tiles = live.view(live.shape[0], -1, BLOCK)
    some, every = tiles.any(-1), tiles.all(-1)
    full = every[:, :, None] & every[:, None, :]
    return *_listed(some[:, :, None] & some[:, None, :] & ~full), *_listed(full)


@torch.compile(dynamic=False)
def _flex(q, k, v, mask):
    return flex_attention(
        *(t.transpose(1, 2) for t in (q, k, v)), block_mask=mask, enable_gqa=True
    ).transpose(1, 2)


def standard(q, k, v, padding_mask):
    # The block mask depends on an input, so it is built in every call.
    # A row that sees no key comes out as zeros.
    def seen(b, h, i, j):
        return padding_mask[b, i] & padding_mask[b, j]

    return _flex(
        q,
        k,
        v,
        BlockMask.from_kv_blocks(*_blocks(padding_mask), BLOCK, seen, compute_q_blocks=False),
    )
