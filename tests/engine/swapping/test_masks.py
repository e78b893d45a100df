"""A dense mask becomes `is_causal` only if it is causal in every call."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from harness.engine.swapping.backend import Backend
from harness.engine.swapping.optimized import Optimized

pytestmark = [pytest.mark.usefixtures("_without_inductor"), pytest.mark.slow]


def causal(n, _):
    return ((torch.arange(n) + 0)[None, :] <= torch.arange(n)[:, None]).expand(2, 1, n, n)


def additive(n, _):
    return torch.full((n, n), -torch.inf).triu(1)


def window(n, _):
    at = torch.arange(n)
    return (at[None, :] <= at[:, None]) & (at[:, None] - at[None, :] < 30)


def padded(n, live):
    return causal(n, live) & live


def written_to(n, live):
    mask = torch.ones(n, n, dtype=torch.bool).tril()
    mask[:, 1].copy_(live[1] & mask[:, 1])
    return mask


def looks_ahead(n, _):
    return torch.arange(n)[None, :] >= torch.arange(n)[:, None]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (causal, [1, 1, 1]),
        (additive, [1, 0, 0]),
        (window, [1, 0, 0]),
        (padded, [0, 0, 0]),
        (written_to, [0, 0, 0]),
        (looks_ahead, [0, 0, 0]),
    ],
)
def test_attention_is_as_it_was_at_every_length_and_padding(mask, expected):
    def attention(x, live):
        return F.scaled_dot_product_attention(x, x, x, mask(x.shape[2], live))

    backend, found = Backend([], [], [], as_graph=False), []
    fast = Optimized(attention, backend)
    for n in (20, 24, 64):
        x, live = torch.randn(2, 3, n, 8), torch.ones(n, dtype=torch.bool)
        torch.testing.assert_close(fast(x, live), attention(x, live))
        live[1] = False
        torch.testing.assert_close(fast(x, live), attention(x, live))
        found.append(backend.causal_masks)
        backend.causal_masks *= n != 20  # the last two lengths share a graph
    assert found == expected


def test_a_mask_that_is_passed_into_checkpointed_layers_is_dropped_there():
    def layer(x, mask):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    def model(x):
        mask = causal(x.shape[2], None)
        return checkpoint(layer, layer(x, mask), mask, use_reentrant=False).square().sum()

    x, fast = (
        torch.randn(2, 3, 20, 8, requires_grad=True),
        Optimized(model, Backend([], [], [], False)),
    )
    torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (fast, model)))
    assert "2 attentions" in fast.report()
