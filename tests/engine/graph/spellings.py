"""Random ways to write attention and products. Each gives a reference and a maker of its inputs."""

import math

import torch
import torch.nn.functional as F

BF16 = torch.bfloat16
NEAR_MISSES = ("other axis", "mask after", "squared", "other rows", "shifted by columns")


def attention(rng, near_miss=None):
    pick = rng.choice
    batch, kv_heads, group = pick([1, 2, 3]), pick([1, 2, 3]), pick([1, 2, 4])
    seq, width, heads = pick([1, 16, 24, 40]), pick([16, 32]), kv_heads * group
    keys = pick([seq, seq + 8]) if seq > 1 else 24
    if near_miss:
        seq = keys = 24
    heads_first, widen = pick([True, False]), pick([torch.Tensor.float] * 2 + [torch.clone])
    scale, scaled = pick([width**-0.5, 0.11]), pick(["q", "k", "scores", "both"])
    repeat = pick(["interleave", "expand", "index"])
    first, second = (pick(["matmul", "einsum", "bmm", "turned"]) for _ in range(2))
    mask = pick(["none", "causal", "bottom right", "window", "lengths", "given", "prefix"])
    mask = "none" if near_miss else mask
    masking = pick(["fill", "fill in place", "where", "add", "add finite"])
    change = pick(["none"] * 4 + ["cap", "slopes", "bias"])
    softmax = pick(["softmax", "exp", "divide last", "lse", "log_softmax"])
    softmax = softmax if widen is torch.Tensor.float else "softmax"
    with_lse, flat = pick([False, False, True]), pick([True, False])

    def make():
        shapes = [(heads, seq), (kv_heads, keys), (kv_heads, keys)]
        qkv = [
            torch.randn(batch, *(e if heads_first else e[::-1]), width, dtype=BF16) for e in shapes
        ]
        given = torch.rand(batch, 1, seq, keys) < 0.6
        given[..., 0] = True
        extras = torch.rand(heads) / 8, torch.randn(1, heads, seq, keys, dtype=BF16)
        return *qkv, torch.randint(1, keys + 1, (batch,)), given, *extras

    def repeated(x):
        if repeat == "interleave":
            return x.repeat_interleave(group, 1)
        if repeat == "index":
            return x[:, torch.arange(heads, device=x.device) // group]
        return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)

    def product(how, a, b):
        if how == "einsum":
            return torch.einsum("bhij,bhjk->hbki", a, b).permute(1, 0, 3, 2)
        if how == "bmm":
            return torch.bmm(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, a.shape[:2])
        return (b.mT @ a.mT).mT if how == "turned" else a @ b

    def masked(s, lengths, given):
        i, j = torch.arange(seq, device=s.device)[:, None], torch.arange(keys, device=s.device)
        seen = {
            "causal": lambda: torch.ones(seq, keys, dtype=torch.bool, device=s.device).tril(),
            "bottom right": lambda: j <= i + keys - seq,
            "window": lambda: (j <= i + keys - seq) & (i + keys - seq - j < 7),
            "lengths": lambda: j < lengths.view(-1, 1, 1, 1),
            "given": lambda: given,
            "prefix": lambda: (j <= i) | (j < 5),
        }[mask]()
        if masking == "where":
            return torch.where(seen, s, -1e30)
        if masking.startswith("add"):
            return s + torch.where(seen, 0.0, -1e9 if "finite" in masking else -math.inf).to(
                s.dtype
            )
        return (
            s.masked_fill_(~seen, -math.inf)
            if "place" in masking
            else s.masked_fill(~seen, -math.inf)
        )

    def reference(q, k, v, lengths, given, slopes, bias):
        q, k, v = (widen(each if heads_first else each.transpose(1, 2)) for each in (q, k, v))
        q = q * scale if scaled == "q" else q * scale**0.5 if scaled == "both" else q
        k = k * scale if scaled == "k" else k / scale**-0.5 if scaled == "both" else k
        s = product(first, q, repeated(k).mT).float()
        s = s / (1 / scale) if scaled == "scores" else s
        if change == "cap":
            s = 3 * torch.tanh(s / 3)
        elif change == "slopes":
            s = s - slopes[:, None, None] * torch.arange(keys, device=s.device)
        elif change == "bias":
            s = s + bias
        s = s if mask == "none" else masked(s, lengths, given)
        total = None
        if near_miss:
            p = _near_miss(near_miss, s)
        elif softmax in ("exp", "divide last"):
            p = (s - s.amax(-1, keepdim=True)).exp()
            total = p.sum(-1, keepdim=True)
            p, total = (p / total, None) if softmax == "exp" else (p, total)
        elif softmax == "lse":
            p = (s - s.logsumexp(-1)[..., None]).exp()
        else:
            p = s.softmax(-1) if softmax == "softmax" else s.log_softmax(-1).exp()
        out = product(second, p.to(v.dtype), repeated(v))
        out = (out if total is None else out / total).to(BF16)
        out = out.transpose(1, 2).reshape(batch, seq, -1) if flat else out
        return (out, s.logsumexp(-1) / math.log(2)) if with_lse else out

    return reference, make


def _near_miss(kind, s):
    if kind == "other axis":
        return s.softmax(-2)
    if kind == "mask after":
        return s.softmax(-1).masked_fill(torch.ones_like(s, dtype=torch.bool).triu(3), 0)
    if kind == "squared":
        return s.softmax(-1) ** 2
    if kind == "other rows":
        return s.exp() / s.exp().sum(-1, keepdim=True).flip(-2)
    shifted = (s - s.amax(-2, keepdim=True)).exp()
    return shifted / shifted.sum(-1, keepdim=True)


def product(rng):
    pick = rng.choice
    dtype = pick([BF16, torch.float16, torch.int8, torch.float8_e4m3fn])
    rows, k, n = pick([(32,), (2, 32), (48,)]), pick([32, 64]), pick([32, 48])
    how, turned = pick(["matmul", "einsum", "linear", "turned"]), pick([True, False])
    scales = pick(["before", "after", "tensor", "none"]) if dtype.itemsize == 1 else "none"
    after, out = (
        pick(["none", "bias", "relu", "gelu", "residual"]),
        pick([BF16, BF16, torch.float32]),
    )

    def make():
        a, b = torch.randn(*rows, k), torch.randn((k, n) if turned else (n, k))
        a, b = ((each * (20 if dtype == torch.int8 else 1)).to(dtype) for each in (a, b))
        return a, b, torch.rand(*rows, 1) + 0.5, torch.rand(n) + 0.5, torch.randn(n, dtype=BF16)

    def reference(a, b, a_scale, b_scale, bias):
        a, b = a.to(torch.float32), (b.T if turned else b).float()
        if scales == "before":
            a, b = a_scale * a, b / b_scale[:, None]
        elif scales == "tensor":
            a, b = a * b_scale[0], b * 0.5
        if how == "einsum":
            y = torch.einsum("...k,nk->...n", a, b)
        elif how == "turned":
            y = (b @ a.flatten(0, -2).T).T.unflatten(0, rows)
        else:
            y = F.linear(a, b, bias.float()) if how == "linear" else a @ b.T
        y = y * a_scale * b_scale if scales == "after" else y
        y = y + bias if after in ("bias", "relu", "gelu") else y
        if after == "residual":
            y += a_scale
        y = y.relu() if after == "relu" else F.gelu(y, approximate="tanh") if after == "gelu" else y
        return y.to(out)

    return reference, make
