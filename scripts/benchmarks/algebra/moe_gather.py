"""Gated experts with the weights gathered for each decoding token, as in gpt-fast's Mixtral."""

import torch
import torch.nn.functional as F

SHAPE = {"tokens": 64, "experts": 128, "hidden": 2048, "inner": 768}
CPU_SHAPE = {"tokens": 16, "experts": 16, "hidden": 64, "inner": 32}
TOP = 8


def make_inputs(tokens, experts, hidden, inner, *, dtype, device):
    def w(n, k):
        return torch.randn(experts, n, k, dtype=dtype, device=device) / k**0.5

    x = torch.randn(tokens, hidden, dtype=dtype, device=device)
    return (
        x,
        torch.randn(tokens, experts, device=device),
        w(inner, hidden),
        w(inner, hidden),
        w(hidden, inner),
    )


def reference(x, logits, gate, up, down):
    shares, chosen = torch.topk(F.softmax(logits, dim=-1), TOP, dim=-1)
    shares = (shares / shares.sum(dim=-1, keepdim=True)).to(x.dtype)
    h = F.silu(torch.einsum("td,tkfd->tkf", x, gate[chosen])) * torch.einsum(
        "td,tkfd->tkf", x, up[chosen]
    )
    return torch.einsum("tkd,tk->td", torch.einsum("tkf,tkdf->tkd", h, down[chosen]), shares)


@torch.compile(dynamic=False)
def _fast(x, logits, gate, up, down):
    best, chosen = logits.topk(TOP)
    routed, order = chosen.flatten().sort()
    ends = (routed <= torch.arange(gate.shape[0], device=x.device)[:, None]).sum(1).int()
    back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    rows = x[order // TOP]
    h = F.silu(torch._grouped_mm(rows, gate.mT, ends)) * torch._grouped_mm(rows, up.mT, ends)
    y = torch._grouped_mm(h, down.mT, ends)[back].view(-1, TOP, x.shape[1])
    return (y * best.softmax(-1)[..., None]).sum(1).to(x.dtype)


def standard(x, logits, gate, up, down):
    return _fast(x, logits, gate, up, down)
