"""Causal attention that also returns each row's log-sum-exp."""

import torch

SHAPE = {"batch": 3, "heads": 16, "seq": 4096, "dim": 128}
CPU_SHAPE = {"batch": 3, "heads": 2, "seq": 48, "dim": 16}


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    return tuple(torch.randn(batch, heads, seq, dim, dtype=dtype, device=device) for _ in range(3))


def reference(q, k, v):
    s = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    s = s.masked_fill(
        ~torch.ones(s.shape[-2:], dtype=torch.bool, device=q.device).tril(), -torch.inf
    )
    return (s.softmax(-1) @ v.float()).to(q.dtype), s.logsumexp(-1)


def standard(q, k, v):
    o, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[:2]
    return o, lse.reshape(q.shape[:3])
