"""Loops over sequences and over experts, as different authors write them."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.engine.graph.rewriting import is_whole, rewrites

HEADS, KV_HEADS, WIDTH, PAGE, SEQUENCES = 4, 2, 32, 4, 5
TOKENS, EXPERTS, HIDDEN, INNER = 48, 4, 32, 16


def r(*sizes):
    return torch.randn(sizes, dtype=torch.bfloat16)


def shuffled(*numbers):
    return torch.tensor(numbers)[torch.randperm(len(numbers))]


def starts_of(lengths):
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def attend(q, k, v, causal=False):
    """Tokens, heads and width. Also the log-sum-exp, to base 2."""
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    s = torch.einsum("qhd,khd->qhk", q.float(), k) * 0.2
    if causal:
        late = torch.arange(len(k)) > torch.arange(len(q))[:, None] + len(k) - len(q)
        s = s.masked_fill(late[:, None].to(s.device), -math.inf)
    return torch.einsum("qhk,khd->qhd", s.softmax(-1), v), s.logsumexp(-1) / math.log(2)


def ragged():
    def make():
        lengths = shuffled(3, 9, 1, 12, 7)
        kv = (r(42, KV_HEADS, WIDTH) for _ in range(2))
        return r(32, HEADS, WIDTH), *kv, starts_of(lengths), starts_of(lengths + 2)

    def reference(q, k, v, q_starts, k_starts):
        out, lse = torch.zeros_like(q), q.new_zeros(q.shape[:2], dtype=torch.float32)
        for b in range(SEQUENCES):
            own, keys = (slice(e[b].item(), e[b + 1].item()) for e in (q_starts, k_starts))
            out[own], lse[own] = attend(q[own], k[keys], v[keys], causal=True)
        return out, lse

    return reference, make


def split_by_lengths():
    def reference(qkv, lengths):
        parts = (each.transpose(0, 2).unbind(1) for each in qkv.split(lengths.tolist()))
        return torch.cat([F.scaled_dot_product_attention(*each) for each in parts], 1)

    return reference, lambda: (r(32, 3, HEADS, WIDTH), shuffled(3, 9, 2, 11, 7))


def pages_with_a_last_length():
    def make():
        counts = shuffled(2, 3, 0, 1, 4)
        kv = (r(16, PAGE, KV_HEADS, WIDTH) for _ in range(2))
        last = torch.randint(1, PAGE + 1, (SEQUENCES,))
        return r(SEQUENCES, HEADS, WIDTH), *kv, starts_of(counts), torch.randperm(16)[:10], last

    def reference(q, k_cache, v_cache, starts, pages, last):
        out, lse = torch.zeros_like(q), q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
        caches = k_cache.float(), v_cache.float()
        for b in range(SEQUENCES):
            own = pages[int(starts[b]) : int(starts[b + 1])]
            if len(own):
                k, v = (
                    torch.cat([e[own[:-1]].flatten(0, 1), e[own[-1], : last[b]]]) for e in caches
                )
                out[b : b + 1], lse[b : b + 1] = attend(q[b, None], k, v)
        return out, lse

    return reference, make


def table_of_head_major_pages():
    def make():
        lengths, table = shuffled(5, 12, 1, 8, 10), torch.randperm(20)[:15].view(SEQUENCES, 3)
        table = table.masked_fill(torch.arange(3) * PAGE >= lengths[:, None], -1)
        return r(SEQUENCES, HEADS, WIDTH), r(20, 2, KV_HEADS, PAGE, WIDTH), table, lengths

    def reference(q, cache, table, lengths):
        outs = []
        for b, n in enumerate(lengths.tolist()):
            own = torch.cat([cache[page] for page in table[b].tolist() if page >= 0], 2)
            outs.append(attend(q[b, None], *own[:, :, :n].transpose(1, 2))[0][0])
        return torch.stack(outs).to(q.dtype)

    return reference, make


def padded_cache():
    def make():
        kv = (r(SEQUENCES, 16, KV_HEADS, WIDTH) for _ in range(2))
        return r(SEQUENCES, 1, HEADS, WIDTH), *kv, shuffled(5, 15, 0, 8, 10)

    def reference(q, k, v, positions):
        out = torch.empty_like(q)
        for b in range(SEQUENCES):
            n = int(positions[b]) + 1
            out[b] = attend(q[b], k[b, :n], v[b, :n])[0]
        return out

    return reference, make


def latent():
    def make():
        queries, caches = (
            (r(SEQUENCES, HEADS, n) for n in (32, 16)),
            (r(300, 1, n) for n in (32, 16)),
        )
        return (
            *queries,
            *caches,
            starts_of(shuffled(3, 90, 2, 130, 7)),
            torch.randperm(300)[:232].int(),
        )

    def reference(q, q_rope, cache, rope, starts, tokens):
        out, lse = torch.zeros_like(q), q.new_zeros(q.shape[:2], dtype=torch.float32)
        for b, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
            own, turned = (e[:, 0].float()[tokens[start:end].long()] for e in (cache, rope))
            s = (q[b].float() @ own.T + q_rope[b].float() @ turned.T) * 0.1
            most = s.amax(-1, keepdim=True)
            weights = (s - most).exp()
            total = weights.sum(-1, keepdim=True)
            out[b], lse[b] = weights @ own / total, (most + total.log())[:, 0]
        return out, lse

    return reference, make


@pytest.mark.parametrize(
    "loop",
    [
        ragged,
        split_by_lengths,
        pages_with_a_last_length,
        table_of_head_major_pages,
        padded_cache,
        latent,
    ],
)
def test_a_loop_over_sequences_becomes_one_call_for_any_lengths(loop):
    kinds, found = rewrites(*loop())
    assert kinds.count("ragged attention") == 1
    assert is_whole(found)


def test_lengths_that_only_python_works_out_are_read_again_in_the_timed_call():
    _, make = padded_cache()
    with pytest.raises(AssertionError, match="written for other values"):
        rewrites(_halved, make)


def _halved(q, k, v, positions):
    ends = [n // 2 + 2 for n in positions.tolist()]
    return torch.stack([attend(q[b], k[b, :n], v[b, :n])[0] for b, n in enumerate(ends)])


def routed():
    weights, chosen = torch.randn(TOKENS, EXPERTS).softmax(-1).topk(2)
    return r(TOKENS, HIDDEN), r(EXPERTS, HIDDEN, HIDDEN) / 4, r(EXPERTS, HIDDEN), chosen, weights


def by_mask(x, w, bias, chosen, weights):
    out = torch.empty_like(x)
    for e in range(EXPERTS):
        if (mask := chosen[:, 0] == e).any():
            out[mask] = F.linear(x[mask], w[e], bias[e]).relu_()
    return out


def by_two_masks(x, w, bias, chosen, weights):
    out = x.float()
    for e, own in enumerate(w.float().unbind()):
        slots = chosen == e
        tokens = slots.any(-1)
        out[tokens] += weights[slots][:, None] * (x[tokens].float() @ own)
    return out.to(x.dtype)


def by_one_hot(x, w, bias, chosen, weights):
    out, masks = torch.zeros_like(x), F.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    for e in range(EXPERTS):
        slot, token = torch.where(masks[e])
        gate, value = (x[None, token].reshape(-1, HIDDEN) @ w[e].T).chunk(2, -1)
        y = (F.silu(gate) * value) @ w[e, :INNER]
        out.index_add_(0, token, (y * weights[token, slot, None]).to(x.dtype))
    return out


def by_dense_weights(x, w, bias, chosen, weights):
    dense = weights.new_zeros(TOKENS, EXPERTS).scatter(1, chosen, weights)
    out = x.new_zeros(x.shape, dtype=torch.float32)
    for e in range(EXPERTS):
        rows = dense[:, e].nonzero().squeeze(1)
        y = x.index_select(0, rows).float() @ (w[e].float() * bias[e].float())
        out = out.index_add(0, rows, y * dense[rows, e].unsqueeze(1))
    return out


def by_sorting(x, w, bias, chosen, weights):
    order, parts, start = chosen.flatten().argsort(), [], 0
    rows = x[order // 2]
    for e, count in enumerate(chosen.flatten().bincount(minlength=EXPERTS).tolist()):
        parts.append(torch.einsum("td,nd->tn", rows[start : start + count], w[e]) + bias[e])
        start += count
    return (torch.cat(parts)[order.argsort()].view(TOKENS, 2, -1) * weights[..., None]).sum(1)


def by_slots(x, w, bias, chosen, weights):
    out = torch.zeros_like(x, dtype=torch.float32)
    for slot, e in itertools.product(range(2), range(EXPERTS)):
        mask = chosen[:, slot] == e
        out[mask] += weights[mask, slot, None] * F.linear(x[mask].float(), w[e].float())
    return out


def of_those_that_occur(x, w, bias, chosen, weights):
    out = torch.zeros_like(x)
    for e in chosen.unique():
        token, slot = (chosen == e).nonzero(as_tuple=True)
        out.index_add_(0, token, (x[token] @ w[e].t() * weights[token, slot, None]).to(x.dtype))
    return out


def of_some_experts(x, w, bias, chosen, weights):
    out = torch.zeros_like(x)
    for e in range(EXPERTS):
        rows = (chosen == e + 1).any(1).nonzero()[:, 0]
        out.index_add_(0, rows, x[rows] @ w[e])
    return out


@pytest.mark.parametrize(
    "reference",
    [
        by_mask,
        by_two_masks,
        by_one_hot,
        by_dense_weights,
        by_sorting,
        by_slots,
        of_those_that_occur,
        of_some_experts,
    ],
)
def test_a_loop_over_experts_becomes_grouped_products_for_any_routing(reference):
    kinds, found = rewrites(reference, routed)
    assert set(kinds) == {"experts"}
    assert is_whole(found)


def test_experts_in_a_list_of_modules_are_stacked_in_the_timed_call():
    def make():
        layers = (torch.nn.Linear(HIDDEN, INNER, dtype=torch.bfloat16) for _ in range(EXPERTS))
        return torch.nn.ModuleList(layers), r(TOKENS, HIDDEN), torch.randint(EXPERTS, (TOKENS,))

    def reference(layers, x, route):
        out = x.new_zeros(TOKENS, INNER)
        for e, layer in enumerate(layers):
            out[route == e] = layer(x[route == e])
        return out

    kinds, found = rewrites(reference, make)
    assert kinds == ["experts"]
    assert is_whole(found)
