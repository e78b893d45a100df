"""GPT-OSS's layer of experts, as transformers runs it for inference on a GPU."""

import torch

SHAPE = {"tokens": 2048, "experts": 32, "hidden": 2880, "inner": 2880}
CPU_SHAPE = {"tokens": 64, "experts": 16, "hidden": 64, "inner": 64}
TOP, LIMIT, SHARPNESS = 4, 7.0, 1.702


def make_inputs(tokens, experts, hidden, inner, *, dtype, device):
    def layer(k, n):
        weight = torch.randn(experts, k, n, dtype=dtype, device=device) / k**0.5
        return weight, torch.randn(experts, n, dtype=dtype, device=device) / 10

    x = torch.randn(tokens, hidden, dtype=dtype, device=device)
    logits = torch.randn(tokens, experts, device=device)
    return x, logits, *layer(hidden, 2 * inner), *layer(inner, hidden)


def _activation(interleaved):
    gate, up = interleaved[..., ::2].clamp(max=LIMIT), interleaved[..., 1::2].clamp(-LIMIT, LIMIT)
    return (up + 1) * (gate * torch.sigmoid(gate * SHARPNESS))


def reference(x, logits, w_in, b_in, w_out, b_out):
    experts = logits.shape[1]
    best, chosen = torch.topk(logits, TOP, dim=-1)
    shares = torch.zeros_like(logits).scatter_(1, chosen, best.softmax(dim=1)).to(x.dtype)
    copies = x.repeat(experts, 1).view(experts, -1, x.shape[1])
    h = _activation(torch.bmm(copies, w_in) + b_in[:, None, :])
    y = torch.bmm(h, w_out) + b_out[:, None, :]
    return (y * shares.transpose(0, 1)[..., None]).sum(dim=0)


@torch.compile(dynamic=False)
def _fast(x, logits, w_in, b_in, w_out, b_out):
    best, chosen = logits.topk(TOP)
    routed, order = chosen.flatten().sort()
    ends = (routed <= torch.arange(len(w_in), device=x.device)[:, None]).sum(1).int()
    back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    h = _activation(torch._grouped_mm(x[order // TOP], w_in, ends).float() + b_in[routed])
    y = torch._grouped_mm(h.to(x.dtype), w_out, ends)[back].view(len(x), TOP, -1)
    return ((y.float() + b_out[chosen]) * best.softmax(-1)[..., None]).sum(1).to(x.dtype)


def standard(*inputs):
    return _fast(*inputs)
