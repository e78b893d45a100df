"""Causal linear attention as a running sum of outer products, as in "Transformers are RNNs"."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 6, "heads": 16, "seq": 4096, "dim": 64}
CPU_SHAPE = {"batch": 1, "heads": 2, "seq": 512, "dim": 16}


def make_inputs(batch, heads, seq, dim, *, dtype, device):
    return tuple(torch.randn(batch, heads, seq, dim, dtype=dtype, device=device) for _ in range(3))


def reference(q, k, v):
    qf, kf = F.elu(q.float()) + 1, F.elu(k.float()) + 1
    context = torch.einsum("bhtd,bhte->bhtde", kf, v.float()).cumsum(dim=2)
    norm = torch.einsum("bhtd,bhtd->bht", qf, kf.cumsum(dim=2)) + 1e-6
    return (torch.einsum("bhtd,bhtde->bhte", qf, context) / norm.unsqueeze(-1)).to(q.dtype)


@torch.compile(dynamic=False)
def _fast(q, k, v):
    shape, low = q.shape, q.dtype
    q, k, v = (t.unflatten(2, (-1, 128)) for t in (q, k, v))
    q, k = ((F.elu(t.float()) + 1).to(low) for t in (q, k))
    earlier = torch.ones(q.shape[2], q.shape[2], dtype=low, device=q.device).tril(-1)
    context = (earlier @ (k.mT @ v).flatten(3)).unflatten(3, (shape[3], -1))
    keys = k.float().sum(3)
    scores = (q @ k.mT).tril()
    norm = scores.float().sum(-1) + (q * (keys.cumsum(2) - keys)[:, :, :, None]).sum(-1) + 1e-6
    return (((scores @ v).float() + q @ context) / norm[..., None]).to(low).view(shape)


def standard(q, k, v):
    return _fast(q, k, v)
