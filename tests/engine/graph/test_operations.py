"""Norms, gates, softmaxes, losses and rotary embeddings are found by their structure."""

import math

import pytest
import torch
import torch.nn.functional as F

from harness.engine.graph.patterns import find_patterns
from harness.engine.graph.recording import record
from harness.engine.graph.rewriting import Choice, rewrite
from harness.engine.kernels.recorded import Recorded
from tests.engine.graph.plain_kernels import KERNELS

CPU, N = torch.device("cpu"), 24
X, W, CLASSES = (2, 5, N), (N,), "classes"
HEADS, TABLE, HALF_TABLE = (2, 5, 3, N), (5, 1, N), (5, 1, N // 2)


def mean(x):
    return x.mean(-1, keepdim=True)


def rms(x, eps=1e-6):
    return x * torch.rsqrt(mean(x**2) + eps)


def in_place_norm(x, residual, w):
    residual += x
    y = residual.clone()
    y *= mean(y * y).add_(1e-6).rsqrt_()
    return y.mul_(w)


def folded_layer_norm(x, w, b):
    variance, centre = torch.var_mean(x, -1, correction=0, keepdim=True)
    scale = (variance + 1e-5).rsqrt() * w
    return x * scale + (b - centre * scale)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def stable_softmax(x):
    exponentials = (x - x.max(-1, keepdim=True).values).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def rotate_half(x):
    return torch.cat([-x[..., N // 2 :], x[..., : N // 2]], -1)


def doubled(table):
    return torch.cat([table, table], -1)


def turned(a, b, cos, sin):
    return a * cos - b * sin, a * sin + b * cos


def into_slices(x, cos, sin):
    out = torch.empty_like(x)
    out[..., ::2], out[..., 1::2] = turned(x[..., ::2], x[..., 1::2], cos, sin)
    return out


def as_complex(x, angles):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3)


# The calls that each is found to be, its reference, and its inputs.
SPELLINGS = {
    "torch's own": ("rms_norm(eps=0.001)", lambda x, w: F.rms_norm(x, W, w, 1e-3), X, W),
    "by a division": ("rms_norm(eps=1e-05)", lambda x: x / (mean(x * x) + 1e-5).sqrt(), X),
    "by a length": (
        "rms_norm(eps=0)",
        lambda w, x: w * x / x.norm(dim=-1, keepdim=True) * N**0.5,
        W,
        X,
    ),
    "by a sum": (
        "rms_norm(eps=1e-06)",
        lambda x, w: x * (x.square().sum(2)[..., None] / N + 1e-6).pow(-0.5) * (1 + w),
        X,
        W,
    ),
    "on heads": ("rms_norm(eps=1e-06)", lambda x, w: rms(x.transpose(1, 2)) * w, HEADS, W),
    "in place": ("add_rms_norm(eps=1e-06)", in_place_norm, X, X, W),
    "with its sum": (
        "add_rms_norm(eps=1e-06)",
        lambda x, r, w: (h := x + r, (rms(h) * w).tanh() + h),
        X,
        X,
        W,
    ),
    "by moments": (
        "layer_norm(eps=1e-05)",
        lambda x, b, w: (x - mean(x)) / (mean(x * x) - mean(x) ** 2 + 1e-5).sqrt() * w + b,
        X,
        W,
        W,
    ),
    "folded": ("layer_norm(eps=1e-05)", folded_layer_norm, X, W, W),
    "over two dimensions": ("layer_norm(eps=1e-05)", lambda x: F.layer_norm(x, X[1:]), X),
    "after a sum": (
        "add_layer_norm(eps=1e-12)",
        lambda x, r, w, b: F.layer_norm(x + r, W, w, b, 1e-12),
        X,
        X,
        W,
        W,
    ),
    "by a sigmoid": ("swiglu", lambda up, g: up * g * g.sigmoid(), X, X),
    "by an exponential": ("swiglu", lambda g, up: g * up / (1 + (-g).exp()), X, X),
    "halves of one tensor": ("swiglu", lambda x: F.silu(x[..., :12]) * x[..., 12:], X),
    "between products": (
        "swiglu",
        lambda x, w: (F.silu(x @ w) * (x @ w.T)) @ w / N,
        X,
        (N, N),
    ),
    "clamped": ("swiglu", lambda g, u: F.silu(g.clamp(max=0.5)) * u.clamp(-1, 1), X, X),
    "gelu by tanh": ("geglu", lambda g, up: tanh_gelu(g) * up, X, X),
    "gelu by erf": ("geglu", lambda g, up: g * 0.5 * (1 + (g / math.sqrt(2)).erf()) * up, X, X),
    "relu": ("reglu", lambda g, up: g.relu() * up, X, X),
    "stable": ("softmax(x, -1)", lambda x: stable_softmax(x / 0.7), X),
    "by its logarithm": ("softmax(x, -1)", lambda x: (x - x.logsumexp(-1, True)).exp(), X),
    "a logarithm": ("log_softmax(x, -1)", lambda x: x - x.exp().sum(-1, True).log(), X),
    "torch's loss": (
        "cross_entropy(sum)",
        lambda x, y: F.cross_entropy(x.mT, y, reduction="sum"),
        X,
        CLASSES,
    ),
    "gathered": (
        "cross_entropy(mean)",
        lambda x, y: (x.logsumexp(-1) - x.gather(-1, y[..., None])[..., 0]).mean(),
        X,
        CLASSES,
    ),
    "indexed": (
        "cross_entropy(none)",
        lambda x, y: -stable_softmax(x.view(10, N))[torch.arange(10), y.flatten()].log(),
        X,
        CLASSES,
    ),
    "a head": (
        "linear_cross_entropy(mean)",
        lambda x, w, y: F.cross_entropy(F.linear(x.tanh(), w).flatten(0, 1), y.flatten()) * 2,
        (2, 5, 16),
        (N, 16),
        CLASSES,
    ),
    "rotate half": (
        "rotary",
        lambda x, c, s: x * doubled(c) + rotate_half(x) * doubled(s),
        HEADS,
        HALF_TABLE,
        HALF_TABLE,
    ),
    "halves, heads first": (
        "rotary",
        lambda x, c, s: torch.cat(turned(*x.transpose(1, 2).chunk(2, -1), c[:, 0], s[:, 0]), -1),
        HEADS,
        HALF_TABLE,
        HALF_TABLE,
    ),
    "interleaved": (
        "rotary",
        lambda x, c, s: torch.stack(turned(x[..., ::2], x[..., 1::2], c, s), -1).flatten(-2),
        HEADS,
        HALF_TABLE,
        HALF_TABLE,
    ),
    "into slices": ("rotary", into_slices, HEADS, HALF_TABLE, HALF_TABLE),
    "complex": ("rotary", as_complex, HEADS, HALF_TABLE),
}
NEAR_MISSES = {
    "epsilon outside the root": (lambda x: x / (mean(x * x).sqrt() + 1e-6), X),
    "a clamp that no value reaches": (lambda x: x * mean(x.clamp(max=1e4) * x).rsqrt(), X),
    "a part of the row": (lambda x: x * mean(x[..., :12] ** 2).rsqrt(), X),
    "another row's scale": (lambda x: x * mean(x * x).rsqrt().transpose(0, 1), (5, 5, N)),
    "an unbiased variance": (lambda x: (x - mean(x)) / x.std(-1, keepdim=True), X),
    "a steeper gate": (lambda g, up: g * (1.702 * g).sigmoid() * up, X, X),
    "a clamped activation": (lambda g, up: F.silu(g).clamp(max=100) * up, X, X),
    "a softly capped gate": (lambda g, up: g * (30 * (g / 30).tanh()).sigmoid() * up, X, X),
    "one more in the sum": (lambda x: x.exp() / (1 + x.exp().sum(-1, True)), X),
    "a shift that stays": (lambda x: (x - x.amax(-1, True)).exp() / x.exp().sum(-1, True), X),
    "a coarser rounding": (lambda x: x * mean(x.bfloat16() * x).rsqrt().bfloat16(), X),
    "the same element twice": (lambda x, c, s: x * c + x * s, HEADS, TABLE, TABLE),
}


def inputs_of(shapes, seed):
    torch.manual_seed(seed)
    return tuple(torch.randint(N, (2, 5)) if e == CLASSES else torch.randn(e) for e in shapes)


def with_kernels(reference, shapes, kernels=KERNELS):
    """The rewrite, after it has been checked on other values than it was recorded with."""
    recorded = Recorded(reference, lambda: inputs_of(shapes, 0), has_tf32=False)
    written = rewrite(recorded.graph, recorded.patterns, Choice(kernels=kernels), CPU)
    ours, theirs = inputs_of(shapes, 1), inputs_of(shapes, 1)
    answer = recorded.called_with_inputs(written.program.function())(*ours)
    torch.testing.assert_close([answer, ours], [reference(*theirs), theirs], rtol=1e-4, atol=1e-4)
    return written


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_kernel_takes_the_place_of_any_spelling(case):
    call, reference, *shapes = SPELLINGS[case]
    written = with_kernels(reference, shapes)
    assert list(written.by_kernel.values()) == [call]
    [pattern] = written.by_kernel
    assert not any(step.vector_flops for step in written.program.steps & set(pattern.steps))


@pytest.mark.parametrize("case", SPELLINGS)
def test_it_is_found_without_values_too(case):
    call, reference, *shapes = SPELLINGS[case]
    inputs = tuple(each.to("meta") for each in inputs_of(shapes, 0))
    with torch.device("meta"):
        graph = record(lambda: reference(*inputs), inputs, has_tf32=False)
    assert call.partition("(")[0] in [each.kind for each in find_patterns(graph)]


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_is_no_pattern(case):
    reference, *shapes = NEAR_MISSES[case]
    assert Recorded(reference, lambda: inputs_of(shapes, 0), has_tf32=False).patterns == []


@pytest.mark.parametrize(
    ("case", "kind"), [("with its sum", "rms_norm"), ("a head", "cross_entropy")]
)
def test_a_library_without_the_fused_kernel_serves_a_part(case, kind):
    _, reference, *shapes = SPELLINGS[case]
    written = with_kernels(reference, shapes, {kind: KERNELS[kind]})
    assert [each.kind for each in written.by_kernel] == [kind]


@pytest.mark.parametrize(
    ("reference", "shapes", "why"),
    [
        (lambda x: x.softmax(1), [X], "do not lie along memory"),
        (lambda x, y: F.cross_entropy(x.mT, y, ignore_index=3), [X, CLASSES], "-100 left out"),
        (lambda x, c, s: x * c + rotate_half(x) * s, [HEADS, TABLE, TABLE], "different tables"),
    ],
)
def test_a_pattern_that_no_kernel_takes_stays_as_it_is(reference, shapes, why):
    written = with_kernels(reference, shapes)
    assert not written.by_kernel
    assert why in written.kernel_refusals[0]


def test_a_smoothed_loss_is_only_a_log_softmax():
    written = with_kernels(
        lambda x, y: F.cross_entropy(x.view(10, N), y.flatten(), label_smoothing=0.1), [X, CLASSES]
    )
    assert [each.kind for each in written.by_kernel] == ["log_softmax"]
