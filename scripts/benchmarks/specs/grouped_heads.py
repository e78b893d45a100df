"""Grouped-query attention by einsum, with an additive mask and the division done last."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = {"batch": 2, "seq": 4096, "heads": 32, "kv_heads": 8, "dim": 128}
CPU_SHAPE = {"batch": 2, "seq": 24, "heads": 6, "kv_heads": 2, "dim": 16}


def make_inputs(batch, seq, heads, kv_heads, dim, *, dtype, device):
    return [torch.randn(batch, seq, n, dim, dtype=dtype) for n in (heads, kv_heads, kv_heads)]


def reference(q, k, v):
    batch, seq, heads, dim = q.shape
    grouped = (q.float() * dim**-0.5).view(batch, seq, k.shape[2], -1, dim)
    logits = torch.einsum("bsngd,btnd->bngst", grouped, k.float())
    logits += torch.full((seq, seq), float("-inf"), device=q.device).triu(1)
    weights = torch.exp(logits - logits.max(dim=-1, keepdim=True).values)
    out = torch.einsum("bngst,btnd->bngsd", weights, v.float()) / weights.sum(-1, keepdim=True)
    return out.permute(0, 3, 1, 2, 4).reshape(batch, seq, heads * dim).to(q.dtype)


def standard(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)
