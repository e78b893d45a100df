"""Causal grouped attention and its gradients by autograd, as in transformers' eager path."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = {"batch": 4, "heads": 32, "seq": 2048, "dim": 128}
CPU_SHAPE = {"batch": 1, "heads": 8, "seq": 128, "dim": 32}


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    return tuple(
        torch.randn(batch, n, seq, dim, dtype=dtype, device=device)
        for n in (heads, heads // 4, heads // 4, heads)
    )


def _repeat_kv(t, times):
    b, h, s, d = t.shape
    return t.unsqueeze(2).expand(b, h, times, s, d).reshape(b, h * times, s, d)


def reference(q, k, v, grad_out):
    seq, times = q.shape[2], q.shape[1] // k.shape[1]
    mask = torch.full((seq, seq), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device).triu(1)
    with torch.enable_grad():
        q, k, v = (t.detach().requires_grad_() for t in (q, k, v))
        scores = (
            torch.matmul(q, _repeat_kv(k, times).transpose(2, 3)) * q.shape[-1] ** -0.5
            + mask[None, None]
        )
        weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
        out = torch.matmul(weights, _repeat_kv(v, times))
        dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad_out)
    return out.detach(), dq, dk, dv


def standard(q, k, v, grad_out):
    with (
        torch.enable_grad(),
        sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True),
    ):
        q, k, v = (t.detach().requires_grad_() for t in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), grad_out)
