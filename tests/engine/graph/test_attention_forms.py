"""Forms of attention that the random spellings do not make."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.engine.graph.rewriting import is_whole, rewrites

SEQ, HEADS, WIDTH = 32, 4, 16


def make():
    qkv = (torch.randn(2, HEADS, SEQ, WIDTH, dtype=torch.bfloat16) for _ in range(3))
    lengths = torch.tensor([5, 20, 7])[torch.randperm(3)]
    return *qkv, torch.randn(2 * SEQ, HEADS), lengths, torch.rand(SEQ // 8, SEQ // 8) < 0.5


def scores(q, k):
    return q.float() @ k.float().mT / math.sqrt(WIDTH)


def ahead():
    return torch.arange(SEQ) - torch.arange(SEQ)[:, None]


def bias_by_distance(q, k, v, table, lengths, blocks):
    bias = F.embedding(ahead().clamp(-9, 9) + 9, table).permute(2, 0, 1)
    return (scores(q, k) + bias).softmax(-1) @ v.float()


def bias_by_head_and_distance(q, k, v, table, lengths, blocks):
    return (scores(q, k) + table.T[:, ahead() + SEQ]).softmax(-1) @ v.float()


def documents_from_lengths(q, k, v, table, lengths, blocks):
    document = torch.arange(3).repeat_interleave(lengths)
    return F.scaled_dot_product_attention(q, k, v, (document[:, None] == document).tril())


def sparse_blocks(q, k, v, table, lengths, blocks):
    seen = blocks.repeat_interleave(8, 0).repeat_interleave(8, 1) | (ahead() == 0)
    return scores(q, k).masked_fill(seen.logical_not(), -math.inf).softmax(-1) @ v.float()


def sink_in_the_denominator(q, k, v, table, lengths, blocks):
    s, sink = scores(q, k).masked_fill(ahead() > 0, -math.inf), table[0].view(-1, 1, 1)
    most = torch.maximum(s.amax(-1, keepdim=True), sink)
    weights = (s - most).exp()
    return weights / (weights.sum(-1, keepdim=True) + (sink - most).exp()) @ v.float()


def padding_as_a_large_number(q, k, v, table, lengths, blocks):
    kept = (torch.arange(SEQ) < lengths[:2, None]).to(q.dtype)[:, None, None]
    s = q @ k.mT * WIDTH**-0.5 + (1.0 - kept) * torch.finfo(q.dtype).min
    return F.dropout(F.softmax(s, -1, dtype=torch.float32).to(q.dtype), 0.1, False) @ v


def padded_queries_zeroed(q, k, v, table, lengths, blocks):
    live = torch.arange(SEQ) < lengths[:2, None]
    hidden = ~(live[:, None, :, None] & live[:, None, None])
    return (
        scores(q, k).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v.float()
    )


def rotated_and_then_gated(q, k, v, table, lengths, blocks):
    q, k = (
        e.float() * table[:SEQ, :1].cos() + e.roll(8, -1) * table[:SEQ, :1].sin() for e in (q, k)
    )
    out = scores(q, k).softmax(-1) @ v.float()
    out *= table[0].view(-1, 1, 1).sigmoid()
    return out


def difference_of_two(q, k, v, table, lengths, blocks):
    first, second = (
        scores(a, b).softmax(-1) @ v.float()
        for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True)
    )
    return first - 0.5 * second


def one_key_head_for_all(q, k, v, table, lengths, blocks):
    s = torch.einsum("bhqd,bkd->bhqk", q.float(), k[:, 0].float()) + torch.full(
        (SEQ, SEQ), -1e9
    ).triu(1)
    return torch.einsum("bhqk,bkd->bqhd", s.softmax(-1), v[:, 0].float())


def last_keys_of_a_cache(q, k, v, table, lengths, blocks):
    s = scores(q[:, :, -1:], k).masked_fill(torch.arange(SEQ) < SEQ - 8, -math.inf)
    return s.softmax(-1) @ v.float(), s.logsumexp(-1)


@pytest.mark.parametrize(
    "reference",
    [
        bias_by_distance,
        bias_by_head_and_distance,
        documents_from_lengths,
        sparse_blocks,
        sink_in_the_denominator,
        padding_as_a_large_number,
        padded_queries_zeroed,
        rotated_and_then_gated,
        difference_of_two,
        one_key_head_for_all,
        last_keys_of_a_cache,
    ],
)
def test_it_becomes_a_call(reference):
    kinds, found = rewrites(reference, make)
    assert all("attention" in kind for kind in kinds)
    assert is_whole(found)


def test_two_plain_products_give_zeros_for_a_padded_query(monkeypatch):
    monkeypatch.setattr("harness.engine.graph.patterns.attention._ON_CPU", ("matmul",))
    _, found = rewrites(padded_queries_zeroed, make)
    assert any("_safe_softmax" in each.program.source for each in found)


def test_attention_whose_weights_are_returned_keeps_its_products():
    def reference(q, k, v, *_):
        weights = scores(q, k).softmax(-1)
        return weights @ v.float(), weights

    _, found = rewrites(reference, make)
    assert not any(each.unwritten or "attention(" in each.program.source for each in found)


def test_a_mask_that_python_builds_from_an_input_is_not_set_up():
    def reference(q, k, v, table, lengths, blocks):
        return F.scaled_dot_product_attention(q, k, v, ahead().abs() < int(lengths.max()))

    for each in rewrites(reference, make)[1]:
        before, timed = each.program.source.split("def run")
        # FlashAttention takes it as a window, which holds only while the input gives that number.
        assert "mask =" in timed or ("window_size" in timed and "assert on_the_host" in timed)
        assert "mask =" not in before


def test_a_bias_by_a_keys_row_and_column_joins_the_product():
    def reference(q, k, v, by_row, by_column):
        s = scores(q, k).unflatten(-1, (8, 8)) + by_row[..., None] + by_column[..., None, :]
        return s.flatten(-2).softmax(-1) @ v.float()

    def make_with_tables():
        return [torch.randn(2, HEADS, 64, n, dtype=torch.bfloat16) for n in (*[WIDTH] * 3, 8, 8)]

    _, found = rewrites(reference, make_with_tables)
    assert any("features" in each.options for each in found)
    assert is_whole(found)
