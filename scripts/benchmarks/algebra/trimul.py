"""AlphaFold's outgoing triangle multiplicative update, as GPU MODE's trimul problem states it."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 1, "seq": 512, "dim": 128, "hidden": 128}
CPU_SHAPE = {"batch": 1, "seq": 32, "dim": 32, "hidden": 32}


def make_inputs(batch, seq, dim, hidden, *, dtype, device):
    def r(*size):
        return torch.randn(*size, dtype=dtype, device=device)

    mask = (torch.rand(batch, seq, seq, device=device) < 0.9).to(dtype)
    norms = 1 + r(dim) / 10, r(dim) / 10, 1 + r(hidden) / 10, r(hidden) / 10
    return (
        r(batch, seq, seq, dim),
        mask,
        *(r(hidden, dim) / dim**0.5 for _ in range(5)),
        r(dim, hidden) / hidden**0.5,
        *norms,
    )


def reference(
    x, mask, left_w, right_w, left_gate, right_gate, out_gate, out_w, gain1, bias1, gain2, bias2
):
    x = F.layer_norm(x, x.shape[-1:], gain1, bias1)
    left = F.linear(x, left_w) * mask.unsqueeze(-1) * F.linear(x, left_gate).sigmoid()
    right = F.linear(x, right_w) * mask.unsqueeze(-1) * F.linear(x, right_gate).sigmoid()
    mixed = torch.einsum("bikc,bjkc->bijc", left, right)
    mixed = F.layer_norm(mixed, mixed.shape[-1:], gain2, bias2)
    return F.linear(mixed * F.linear(x, out_gate).sigmoid(), out_w)


@torch.compile(dynamic=False)
def _fast(
    x, mask, left_w, right_w, left_gate, right_gate, out_gate, out_w, gain1, bias1, gain2, bias2
):
    # One product for the five projections, with channels first, as the batched product wants.
    b, n, _, dim = x.shape
    rows = F.layer_norm(x, (dim,), gain1, bias1).view(-1, dim)
    left, right, lg, rg, og = (
        torch.cat((left_w, right_w, left_gate, right_gate, out_gate)) @ rows.T
    ).chunk(5)
    left, right = (
        (t * g.sigmoid() * mask.view(-1)).view(-1, n, n) for t, g in ((left, lg), (right, rg))
    )
    mixed = (left @ right.mT).view(-1, b * n * n).float()
    mean = mixed.mean(0)
    mixed = (mixed - mean) * (mixed.square().mean(0) - mean.square() + 1e-5).rsqrt() * gain2[
        :, None
    ] + bias2[:, None]
    return ((mixed * og.sigmoid()).to(x.dtype).T @ out_w.T).view(x.shape)


def standard(*inputs):
    return _fast(*inputs)
