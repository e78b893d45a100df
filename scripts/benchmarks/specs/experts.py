"""A routed layer of experts, written as a loop."""

import torch

SHAPE = {"tokens": 16384, "experts": 32, "hidden": 2048, "inner": 4096}
CPU_SHAPE = {"tokens": 64, "experts": 4, "hidden": 32, "inner": 48}


def make_inputs(tokens, experts, hidden, inner, *, dtype, device):
    x = torch.randn(tokens, hidden, dtype=dtype, device=device)
    w = torch.randn(experts, inner, hidden, dtype=dtype, device=device) / hidden**0.5
    return x, w, torch.randint(experts, (tokens,), device=device)


def reference(x, w, route):
    y = torch.zeros(x.shape[0], w.shape[1], device=x.device)
    for e in range(w.shape[0]):
        rows = (route == e).nonzero()[:, 0]
        y[rows] = x[rows].float() @ w[e].float().T
    return y.to(x.dtype)


def standard(x, w, route):
    routed, order = route.sort()
    ends = torch.searchsorted(routed, torch.arange(w.shape[0], device=x.device), right=True).int()
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return torch._grouped_mm(x[order], w.mT, ends)[back]
