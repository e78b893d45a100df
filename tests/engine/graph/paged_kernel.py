"""Attention that does just what a Batch says, to hold the writers to what libraries are told."""

import itertools

import torch

from harness.engine.graph.patterns.attention.batches import LN_2, AttentionKernel


def plan(batch, device):
    def attend(queries, keys, values):
        q, k = torch.cat(queries, -1).flatten(0, -3).float(), torch.cat(keys, -1)
        assert (q.shape[1], *k.shape[1:]) == (batch.heads, batch.page, batch.key_heads, q.shape[2])
        assert (q.shape[2], values.shape[3]) == batch.widths
        assert not batch.is_latent or torch.equal(values, k[..., : batch.widths[1]])
        out, lse = q.new_zeros(*q.shape[:2], values.shape[3]), q.new_zeros(q.shape[:2])
        bounds = (itertools.pairwise(e.tolist()) for e in (batch.query_starts, batch.page_starts))
        for rows, pages, length in zip(*bounds, batch.lengths.tolist(), strict=True):
            rows, own = slice(*rows), batch.pages[slice(*pages)].to(device)
            own = [each[own].flatten(0, 1)[:length].float() for each in (k, values)]
            own = [each.repeat_interleave(batch.heads // batch.key_heads, 1) for each in own]
            scores = _scores(batch, q[rows], own[0])
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), own[1])
            lse[rows] = scores.logsumexp(-1).T / LN_2
        return out.to(batch.dtype), lse if batch.wants_lse else None

    return attend


def _scores(batch, q, k):
    scores = torch.einsum("qhd,khd->hqk", q, k) * batch.scale
    scores = batch.cap * (scores / batch.cap).tanh() if batch.cap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    left, right = (torch.inf if each is None else each for each in batch.window)
    return scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)


KERNEL = AttentionKernel(lambda batch: batch.dtype != torch.float64, plan, is_base_two=True)
