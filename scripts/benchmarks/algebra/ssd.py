"""Mamba-2's state-space layer in chunks, as state-spaces/mamba's minimal listing computes it."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 4, "seq": 4096, "heads": 32, "dim": 64, "state": 128}
CPU_SHAPE = {"batch": 2, "seq": 512, "heads": 4, "dim": 16, "state": 32}
CHUNK = 64


def make_inputs(batch, seq, heads, dim, state, *, dtype, device):
    x = torch.randn(batch, seq, heads, dim, dtype=dtype, device=device)
    step = F.softplus(torch.randn(batch, seq, heads, device=device) - 4)
    rate = -torch.rand(heads, device=device).exp()
    write, read = (torch.randn(batch, seq, 1, state, dtype=dtype, device=device) for _ in range(2))
    return x, step, rate, write, read


def _decays(logs):
    """Returns exp(logs[j + 1] + ... + logs[i]) at [i, j], and zero above the diagonal."""
    count = logs.shape[-1]
    ones = torch.ones(count, count, dtype=torch.bool, device=logs.device)
    columns = logs.unsqueeze(-1).expand(*logs.shape, count).masked_fill(~ones.tril(-1), 0)
    return columns.cumsum(-2).masked_fill(~ones.tril(), -torch.inf).exp()


def reference(x, step, rate, write, read):
    whole = x * step.unsqueeze(-1), rate * step, write, read
    u, logs, write, read = (each.float().unflatten(1, (-1, CHUNK)) for each in whole)
    logs = logs.permute(0, 3, 1, 2)
    running = logs.cumsum(-1)
    within = torch.einsum("bcihn,bcjhn,bhcij,bcjhp->bcihp", read, write, _decays(logs), u)
    to_end = (running[..., -1:] - running).exp()
    states = torch.einsum("bcjhn,bhcj,bcjhp->bchpn", write, to_end, u)
    states = torch.cat((torch.zeros_like(states[:, :1]), states), dim=1)
    states = torch.einsum("bhzc,bchpn->bzhpn", _decays(F.pad(running[..., -1], (1, 0))), states)
    across = torch.einsum("bcihn,bchpn,bhci->bcihp", read, states[:, :-1], running.exp())
    return (within + across).flatten(1, 2).to(x.dtype), states[:, -1].to(x.dtype)


@torch.compile(dynamic=False)
def _fast(x, step, rate, write, read):
    # Longer chunks, tensor cores, and one product for all heads where they share an operand.
    (batch, _, heads, dim), low, size = x.shape, x.dtype, 2 * CHUNK
    whole = x * step[..., None], rate * step, write[:, :, 0], read[:, :, 0]
    u, logs, write, read = (each.unflatten(1, (-1, size)) for each in whole)
    chunks, running = u.shape[1], logs.mT.cumsum(-1)
    i, z = torch.arange(size, device=x.device), torch.arange(chunks + 1, device=x.device)
    decays = torch.where(i[:, None] >= i, running[..., None] - running[..., None, :], -torch.inf)
    mixing = ((read @ write.mT)[:, :, None] * decays.exp()).to(low)
    within = mixing @ u.transpose(2, 3).to(low)
    to_end = (running[..., -1:] - running).exp().mT
    states = (u * to_end[..., None]).to(low).flatten(3).mT @ write
    ends = F.pad(running[..., -1].mT.cumsum(-1), (1, 0))
    carry = torch.where(z[:, None] >= z[1:], ends[..., None] - ends[..., None, 1:], -torch.inf)
    states = carry.exp().to(low) @ states.view(batch, chunks, heads, -1).transpose(1, 2)
    before = states[:, :, :-1].transpose(1, 2).reshape(batch, chunks, heads * dim, -1)
    across = (read @ before.mT).view(u.shape) * running.exp().mT[..., None]
    y = (across + within.transpose(2, 3)).to(low).reshape(x.shape)
    return y, states[:, :, -1].unflatten(-1, (dim, -1)).contiguous()


def standard(*inputs):
    return _fast(*inputs)
