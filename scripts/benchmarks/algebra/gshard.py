"""Top-2 experts with a capacity, by one-hot einsums, as in GShard, fairscale and DeepSpeed."""

import torch
import torch.nn.functional as F

SHAPE = {"tokens": 8192, "experts": 16, "hidden": 1024, "inner": 4096}
CPU_SHAPE = {"tokens": 256, "experts": 8, "hidden": 64, "inner": 128}


def make_inputs(tokens, experts, hidden, inner, *, dtype, device):
    def w(k, n):
        return torch.randn(experts, k, n, dtype=dtype, device=device) / k**0.5

    x = torch.randn(tokens, hidden, dtype=dtype, device=device)
    return x, torch.randn(tokens, experts, device=device), w(hidden, inner), w(inner, hidden)


def reference(x, logits, w_in, w_out):
    tokens, experts = logits.shape
    capacity = 2 * tokens // experts
    gates = logits.softmax(dim=1)
    first = F.one_hot(logits.argmax(dim=1), experts)
    second = F.one_hot(logits.masked_fill(first.bool(), -torch.inf).argmax(dim=1), experts)
    place1 = first.cumsum(0) - 1
    place2 = second.cumsum(0) - 1 + first.sum(0, keepdim=True)
    first, second = first * (place1 < capacity), second * (place2 < capacity)
    gate1, gate2 = (gates * first).sum(1), (gates * second).sum(1)
    total = (gate1 + gate2).clamp(min=1e-9)
    combine = 0
    for gate, chosen, place in ((gate1, first, place1), (gate2, second, place2)):
        slot = F.one_hot((place * chosen).sum(1), capacity).to(gates.dtype)
        combine = combine + torch.einsum("se,sc->sec", (gate / total)[:, None] * chosen, slot)
    sent = torch.einsum("sec,sm->ecm", combine.bool().to(x.dtype), x)
    h = F.relu(torch.einsum("ecm,emh->ech", sent, w_in))
    return torch.einsum("sec,ecm->sm", combine.to(x.dtype), torch.einsum("ech,ehm->ecm", h, w_out))


@torch.compile(dynamic=False)
def _fast(x, logits, w_in, w_out):
    tokens, experts = logits.shape
    capacity = 2 * tokens // experts
    ids, first = torch.arange(experts, device=x.device), logits.argmax(1)
    chosen = torch.stack((first, logits.masked_fill(ids == first[:, None], -torch.inf).argmax(1)))
    place = (ids[:, None] == chosen.view(1, -1)).cumsum(1, dtype=torch.int32).gather(
        0, chosen.view(1, -1)
    ).view(2, -1) - 1
    kept = place < capacity
    gate = logits.softmax(1).T.gather(0, chosen) * kept
    gate = gate / gate.sum(0).clamp(min=1e-9)
    slot = torch.where(kept, chosen * capacity + place, experts * capacity)
    source = slot.new_zeros(experts * capacity + 1).scatter(
        0, slot.view(-1), torch.arange(2 * tokens, device=x.device) % tokens
    )
    y = ((x[source[:-1]].view(experts, capacity, -1) @ w_in).relu() @ w_out).flatten(0, 1)
    slot = slot.clamp(max=experts * capacity - 1)
    return (y[slot[0]] * gate[0, :, None] + y[slot[1]] * gate[1, :, None]).to(x.dtype)


def standard(x, logits, w_in, w_out):
    return _fast(x, logits, w_in, w_out)
