"""A layer of gated experts, two for each token."""

import torch
import torch.nn.functional as F

SHAPE = {"tokens": 8192, "experts": 16, "hidden": 2048, "inner": 1408}
CPU_SHAPE = {"tokens": 48, "experts": 4, "hidden": 32, "inner": 16}


def make_inputs(tokens, experts, hidden, inner, *, dtype, device):
    up = torch.randn(experts, 2 * inner, hidden, dtype=dtype) / hidden**0.5
    down = torch.randn(experts, hidden, inner, dtype=dtype) / inner**0.5
    weights, chosen = torch.randn(tokens, experts).softmax(-1).topk(2)
    return torch.randn(tokens, hidden, dtype=dtype), up, down, chosen, weights


def reference(x, up, down, chosen, weights):
    out = torch.zeros_like(x, dtype=torch.float32)
    masks = F.one_hot(chosen, len(up)).permute(2, 1, 0)
    for expert in range(len(up)):
        slot, token = torch.where(masks[expert])
        if token.numel() == 0:
            continue
        gate, value = F.linear(x[token].float(), up[expert].float()).chunk(2, dim=-1)
        y = F.linear(F.silu(gate) * value, down[expert].float())
        out.index_add_(0, token, y * weights[token, slot, None])
    return out.to(x.dtype)


@torch.compile
def standard(x, up, down, chosen, weights):
    routed, order = chosen.flatten().sort()
    ends = torch.searchsorted(routed, torch.arange(len(up), device=x.device), right=True).int()
    gate, value = torch._grouped_mm(x[order // 2], up.mT, ends).chunk(2, dim=-1)
    y = torch._grouped_mm(F.silu(gate) * value, down.mT, ends)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (y[back].unflatten(0, (-1, 2)) * weights[..., None]).sum(1).to(x.dtype)
