"""Attention that a reference works out tile by tile."""

import math

import pytest
import torch
import torch.nn.functional as F

from harness.engine.graph.counting import count_version, version_of
from tests.engine.graph.rewriting import is_whole, rewrites

SEQ, TILE = 56, 16  # the last tile is shorter


def make():
    return [torch.randn(2, 4, SEQ, 16, dtype=torch.bfloat16) for _ in range(3)]


def spans():
    return [slice(at, min(SEQ, at + TILE)) for at in range(0, SEQ, TILE)]


def ahead(rows, columns):
    return torch.arange(SEQ)[columns] - torch.arange(SEQ)[rows, None]


def running(q, k, v, rows, columns, hidden=None, decay=1):
    """The weighted sum, the sum of the weights, and the maximum."""
    most = torch.full((*q[:, :, rows].shape[:3], 1), -1e30)
    total, sums = torch.zeros_like(most), torch.zeros_like(q[:, :, rows], dtype=torch.float32)
    for each in columns:
        s = q[:, :, rows].float() @ k[:, :, each].float().mT * 0.25
        s = s.masked_fill(hidden(ahead(rows, each)), -math.inf) if hidden else s
        new = torch.maximum(most, s.amax(-1, keepdim=True))
        p, shrunk = (s - new).exp(), (decay * (most - new)).exp()
        total = total * shrunk + p.sum(-1, keepdim=True)
        sums, most = sums * shrunk + p @ v[:, :, each].float(), new
    return sums, total, most


def over_keys_alone(q, k, v):
    sums, total, _ = running(q, k, v, slice(None), spans())
    return (sums / total).to(q.dtype)


def causal_with_lse(q, k, v):
    outs, lses = [], []
    for at, rows in enumerate(spans()):
        sums, total, most = running(q, k, v, rows, spans()[: at + 1], lambda ahead: ahead > 0)
        outs.append(sums / total)
        lses.append((most + total.log())[..., 0])
    return torch.cat(outs, 2).to(q.dtype), torch.cat(lses, 2)


def window_with_grouped_heads(q, k, v):
    k, v = (each[:, :2].repeat_interleave(2, 1) for each in (k, v))
    out = torch.empty_like(q)
    for at, rows in enumerate(spans()):
        columns = spans()[max(0, at - 1) : at + 1]
        sums, total, _ = running(q, k, v, rows, columns, lambda e: (e > 0) | (e < -9))
        out[:, :, rows] = sums / total
    return out


def keys_outermost_and_in_place(q, k, v):
    q, k, v = (each.transpose(1, 2).contiguous() for each in (q, k, v))
    out, total = torch.zeros(q.shape), torch.zeros(2, 4, SEQ)
    most = torch.ones(2, 4, SEQ) * -1e10
    for columns in spans():
        for rows in spans():
            s = torch.einsum("bihd,bjhd->bhij", q[:, rows] / 4, k[:, columns]).float()
            own = s.max(-1).values
            p = torch.exp(s - own[..., None])
            new = torch.maximum(own, most[..., rows])
            before, now = (most[..., rows] - new).exp() * total[..., rows], (own - new).exp()
            after = before + now * p.sum(-1) + 1e-10
            pv = torch.einsum("bhij,bjhd->bihd", p, v[:, columns].float())
            out[:, rows].mul_((before / after).mT[..., None]).add_(pv * (now / after).mT[..., None])
            total[..., rows], most[..., rows] = after, new
    return out


def merged_by_lse(q, k, v):
    out = lse = None
    for each in spans():
        s = q.float() @ k[:, :, each].float().mT / 4
        own, own_lse = s.softmax(-1) @ v[:, :, each].float(), s.logsumexp(-1, keepdim=True)
        if out is None:
            out, lse = own, own_lse
        else:
            out = out - torch.sigmoid(own_lse - lse) * (out - own)
            lse = lse - F.logsigmoid(lse - own_lse)
    return out, lse


@pytest.mark.parametrize(
    "reference",
    [
        over_keys_alone,
        causal_with_lse,
        window_with_grouped_heads,
        keys_outermost_and_in_place,
        merged_by_lse,
    ],
)
def test_tiles_become_one_call(reference):
    kinds, found = rewrites(reference, make)
    assert kinds == ["tiled attention"]
    assert is_whole(found)


def test_tiles_that_are_merged_wrongly_are_not_taken_for_a_softmax():
    def reference(q, k, v):
        sums, total, _ = running(q, k, v, slice(None), spans(), decay=0.5)
        return sums / total

    assert "tiled attention" not in version_of(reference, make(), False).patterns[0].kind


def test_a_maximum_that_is_returned_is_said_to_be_in_the_way():
    def reference(q, k, v):
        sums, total, most = running(q, k, v, slice(None), spans())
        return sums / total, total.log() + most, most * 0

    _, found = rewrites(reference, make)
    assert "more of its tiles is used" in found[0].unwritten["tiled attention"].why


def test_causal_tiles_count_the_scores_that_are_seen():
    work = count_version(version_of(causal_with_lse, make(), False)).work
    assert sum(work.matrix_flops.values()) == pytest.approx(4 * 8 * 16 * SEQ * (SEQ + 1) / 2)
