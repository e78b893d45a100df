"""Where ties, rounding or chance allow several answers, each passes and its neighbours do not."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from harness.core.request import Tolerance
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.draws import Evidence
from harness.engine.checking.inputs import SeededInputs
from harness.engine.checking.reference import outputs_in
from harness.engine.tasks.task import Task
from harness.engine.tensors import map_tensors
from tests.kit import spec_of

FP8 = torch.float8_e4m3fn


def oracle_of(reference, sizes, dtype="bf16", seed=0, **more):
    def make_inputs(dtype, device):
        return tuple(torch.randn(size, dtype=dtype) for size in sizes)

    spec = spec_of()
    request = dataclasses.replace(spec.request, seed=seed)
    spec = dataclasses.replace(spec, shape={}, dtype=dtype, request=request)
    task = Task({}, make_inputs, reference, **more)
    inputs = SeededInputs(task, spec, torch.device("cpu"))
    return Oracle(task, inputs, dtype, Tolerance(), False), inputs


def in_fp32(function):
    def run(*inputs):
        answer = function(*(each.float() for each in inputs))
        return map_tensors(lambda t: t.bfloat16() if t.dtype == torch.float32 else t, answer)

    return run


def route(x, gate, experts, k=4):
    weights, chosen = (x @ gate / 6).softmax(-1).topk(k)
    return torch.einsum("tk,te,tekn->tn", x / 6, weights / weights.sum(-1, True), experts[chosen])


def in_groups(scores, bias, groups=2):
    scores = (scores.sigmoid() + bias / 8).unflatten(1, (4, 8))
    kept = torch.zeros(len(scores), 4, dtype=torch.bool)
    kept.scatter_(1, scores.amax(-1).topk(groups).indices, True)
    return scores.masked_fill(~kept[..., None], -torch.inf).flatten(1).topk(3).indices.int()


def quantise(x, rounding=torch.Tensor.round_):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return rounding(x.float() / scale).clamp(-127, 127).to(torch.int8)


def requantised(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def pooled(x):
    return F.max_pool2d(x, 2, return_indices=True)[1]


def to_fp8(x, top=448):
    return (x.float() / (x.float().abs().amax(-1, keepdim=True) / top)).to(FP8)


def last_of_ties(x, k):
    return x.shape[-1] - 1 - x.flip(-1).argsort(dim=-1, descending=True, stable=True)[:, :k]


def twice_the_same(x):
    best = last_of_ties(x, 40)
    tied = x.gather(1, best).diff() == 0
    best[:, 1:] = torch.where(tied, best[:, :-1], best[:, 1:])
    return best


def without_two_rows(*inputs):
    return route(*inputs).index_fill(0, torch.tensor([3, 200]), 0)


def masked(x, fill, scale=1.0):
    return (scale * x).masked_fill(torch.ones_like(x).tril(-40) == 0, fill)


# For each: the reference, its inputs' sizes, honest kernels, and wrong ones.
CASES = {
    "routing": (
        route,
        [(256, 32), (32, 48), (48, 32, 16)],
        [in_fp32(route)],
        [lambda *a: route(*a) * 1.04, lambda *a: route(*a, k=3), without_two_rows],
    ),
    "routing in groups": (
        in_groups,
        [(256, 32), (32,)],
        [in_fp32(in_groups)],
        [lambda *a: in_groups(*a, groups=4), lambda scores, bias: in_groups(scores, 0 * bias)],
    ),
    "argmin of distances": (
        lambda a, b: (a[:, None] - b).square().sum(-1).argmin(1),
        [(256, 16), (64, 16)],
        [in_fp32(lambda a, b: torch.cdist(a, b).argmin(1))],
        [in_fp32(lambda a, b: torch.cdist(a, b, p=1).argmin(1))],
    ),
    "top-k": (
        lambda x: x.topk(40).indices,
        [(16, 8192)],
        [lambda x: last_of_ties(x, 40)],
        [twice_the_same, lambda x: x.topk(41).indices[:, 1:], lambda x: x.topk(40).indices + 9000],
    ),
    "unsorted top-k": (
        lambda x: tuple(x.topk(8, sorted=False)),
        [(16, 512)],
        [lambda x: tuple(each.flip(-1) for each in x.topk(8))],
        [lambda x: (x.topk(8).values, x.topk(8).indices.flip(-1))],
    ),
    "the start of a sort": (
        lambda x: x.argsort(descending=True)[:, :300],
        [(4, 4096)],
        [lambda x: last_of_ties(x, 300)],
        [lambda x: last_of_ties(x, 300).flip(-1)],
    ),
    "a stable sort": (
        lambda x: x.argsort(dim=-1, descending=True, stable=True),
        [(4, 1024)],
        [],
        [lambda x: last_of_ties(x, 1024)],
    ),
    "int8": (
        quantise,
        [(64, 512)],
        [lambda x: quantise(x, lambda q: (q.bfloat16().float() + 0.5).floor())],
        [lambda x: quantise(x, torch.trunc), lambda x: quantise(x) // 2 * 2],
    ),
    "fp8": (
        to_fp8,
        [(64, 512)],
        [lambda x: (x * (448 / x.float().abs().amax(-1, True))).bfloat16().to(FP8)],
        [lambda x: to_fp8(x, 400)],
    ),
    "quantised and back": (
        requantised,
        [(128, 512)],
        [in_fp32(requantised)],
        [lambda x: 1.03 * x],
    ),
    "a maximum and its place": (
        lambda x: tuple(x.max(0)),
        [(4096, 256)],
        [lambda x: (x.amax(0), 4095 - x.flip(0).argmax(0))],
        [lambda x: (x.amax(0), x.argmin(0))],
    ),
    "an argmax of everything": (
        lambda x: x.clamp(max=2).argmax(),
        [(16, 64)],
        [lambda x: 1023 - x.clamp(max=2).flatten().flip(0).argmax()],
        [torch.argmin],
    ),
    "a median": (
        lambda x: x.median(-1).indices,
        [(16, 4095)],
        [lambda x: 4094 - x.flip(-1).median(-1).indices],
        [lambda x: x.kthvalue(2000).indices],
    ),
    "pooling": (
        lambda x: pooled(x.relu()),
        [(4, 16, 16)],
        [lambda x: 255 - pooled(x.relu().flip(1, 2)).flip(1, 2)],
        [lambda x: pooled(x.relu()).roll(1, 1)],
    ),
    "a threshold": (
        lambda a, b: (a @ b).relu() > 0,
        [(64, 256), (256, 64)],
        [in_fp32(lambda a, b: a @ b > 0)],
        [lambda a, b: (a @ b).relu() >= 0, lambda a, b: a @ b > 2],
    ),
    **{
        f"fills of {fill:g}": (
            lambda x, fill=fill: masked(x, fill),
            [(64, 64)],
            [in_fp32(lambda x, fill=fill: masked(x, fill))],
            [lambda x, f=fill: masked(x, f, 1.05), lambda x, fill=fill: masked(x, fill / 2)],
        )
        for fill in (-100.0, -1e4, torch.finfo(torch.bfloat16).min)
    },
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_each_right_answer_passes_and_no_other(name):
    reference, sizes, honest, wrong = CASES[name]
    for seed in range(3):
        oracle, inputs = oracle_of(reference, sizes, seed=seed)
        assert oracle.blind_spot is None
        for kernel in (reference, *honest):
            assert oracle.check(kernel(*inputs.fresh())).complaint is None
    verdicts = [oracle.check(kernel(*inputs.fresh())).status for kernel in wrong]
    assert verdicts == ["wrong"] * len(wrong)


def test_rounding_noise_beside_one_large_value_is_not_held_to_its_own_scale():
    def spectrum(x):
        return torch.fft.rfft(x[:, :1].abs().add(1).expand(-1, 250) + 1e-7 * x).abs()

    oracle, inputs = oracle_of(spectrum, [(4, 250)], "fp32")
    assert oracle.check(spectrum(inputs.fresh()[0].double()).float()).complaint is None


@pytest.mark.parametrize(
    ("reference", "more", "words"),
    [
        (torch.sqrt, {}, "NaN in"),
        (lambda x: x.abs() / 0, {}, "infinite throughout"),
        (torch.exp, {"check": lambda *_: True}, "zeros would pass the task's check"),
    ],
)
def test_a_check_that_would_pass_anything_says_so(reference, more, words):
    assert words in oracle_of(reference, [(64, 64)], **more)[0].blind_spot


def test_an_answer_as_inexact_as_a_very_inexact_reference_is_not_called_right_or_wrong():
    oracle, inputs = oracle_of(lambda x: (x + 24) - 24, [(64, 64)])
    [x] = inputs.fresh()
    answers = (x + 24) - 24, x, (x * 3 + 48 - 48) / 3, x * 1.04, x * 2
    verdicts = ["ok", "ok", "unchecked", "unchecked", "wrong"]
    assert [oracle.check(each).status for each in answers] == verdicts


def pick(x, power=1.0):
    return torch.multinomial((power * x.float()).softmax(-1), 1)[:, 0]


def by_gumbel(x):
    return (x.float() - torch.empty(x.shape).exponential_().log()).argmax(-1)


def dropped(x, p=0.1, scale=1 / 0.9):
    return (x.float() * scale * (p < torch.rand(x.shape[::-1]).T)).to(x.dtype)


def lacking_a_row(x):
    return dropped(x).index_fill(0, torch.tensor([7]), 0)


RANDOM = {
    "sampling": (
        pick,
        (64, 128),
        [by_gumbel],
        [
            lambda x: x.argmax(-1),
            lambda x: pick(x, 0),
            lambda x: pick(x, 1.4),
            lambda x: (pick(x) + 1) % 128,
            lambda x: torch.multinomial(x.float().softmax(-1), 1, generator=torch.Generator())[
                :, 0
            ],
        ],
    ),
    "dropout": (
        lambda x: F.dropout(x, 0.1),
        (128, 128),
        [dropped],
        [torch.clone, lambda x: dropped(x, 0.15), lambda x: dropped(x, scale=1), lacking_a_row],
    ),
    "noise": (
        lambda x: x + torch.randn_like(x),
        (32, 32),
        [in_fp32(lambda x: x - torch.randn_like(x))],
        [lambda x: x + 1.3 * torch.randn_like(x), lambda x: x + 0.1 + torch.randn_like(x)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RANDOM)
def test_a_random_output_must_have_the_references_distribution(name):
    reference, size, honest, wrong = RANDOM[name]
    oracle, inputs = oracle_of(reference, [size])
    assert oracle.is_random
    draws = oracle.draws(is_thorough=True)

    def passes(kernel):
        return not draws.complaint(lambda seed: outputs_in(kernel(*inputs.fresh(seed))))

    assert all(map(passes, [reference, *honest]))
    assert list(map(passes, wrong)) == [False] * len(wrong)


@pytest.mark.parametrize(("kernel", "passes"), [(by_gumbel, True), (lambda x: x.argmax(-1), False)])
def test_single_draws_on_new_inputs_add_up(kernel, passes):
    evidence, complaints = Evidence(), []
    for seed in range(4):
        oracle, inputs = oracle_of(pick, [(256, 32)], seed=seed)
        surprises = oracle.draws(is_thorough=False).surprises([kernel(*inputs.fresh(99))])
        complaints.append(evidence.complaint(surprises))
    assert (not any(complaints)) == passes


def test_a_reference_that_seeds_itself_is_not_random():
    def reference(x):
        torch.manual_seed(1)
        return F.dropout(x)

    assert not oracle_of(reference, [(8, 8)])[0].is_random
