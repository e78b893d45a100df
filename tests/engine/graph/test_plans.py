"""The least work of references, against arithmetic, and the calls that plans are lowered to."""

import math
import runpy

import pytest
import torch
import torch.nn.functional as F

from harness.engine.graph.counting import count_version, version_of
from harness.engine.graph.planning import plans_of
from harness.engine.graph.plans.rearranging import laid_out, merged
from harness.engine.graph.plans.rolling import rolled
from harness.engine.graph.waste import waste_in
from harness.engine.placing import placed_on
from harness.engine.quality.reductions import reducible_work
from tests.engine.graph.test_counting import META, t
from tests.kit import ROOT

N, D, R = 4096, 1024, 16


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def planned(reference, *inputs):
    with placed_on(inputs[0].device):
        version = version_of(reference, inputs, has_tf32=True)
        count = count_version(version)
    return version, count, plans_of(version, count)


def waste(reference, *inputs):
    with placed_on(inputs[0].device):
        version = version_of(reference, inputs, has_tf32=True)
        return waste_in(version, count_version(version).work)


def error_of(version, reference, inputs):
    got = version.called_with_inputs(version.program.function())(*inputs).double()
    expected = reference(*(e.double() if e.is_floating_point() else e for e in inputs))
    return float((got - expected).norm() / expected.norm())


def randn(*sizes, dtype=torch.bfloat16):
    return torch.randn(sizes, dtype=dtype)


@pytest.mark.parametrize(
    ("reference", "inputs", "flops"),
    [
        (lambda x, a, b: x @ (a @ b), [t(N, D), t(D, R), t(R, D)], 4 * N * D * R),
        (lambda x, w: (x @ w).sum(1), [t(N, D), t(D, N)], 0),
        (lambda x, w: (x @ w)[-R:], [t(N, D), t(D, N)], 2 * R * D * N),
        (lambda x, y: (x @ y.T).diagonal().clone(), [t(N, D), t(N, D)], 0),
        (lambda d, w: d.diag_embed() @ w, [t(N), t(N, N)], 0),
        (lambda at, w: F.one_hot(at, N).to(w.dtype) @ w, [t(N, dtype=torch.int64), t(N, D)], 0),
        (lambda q, k, v: q @ k.T @ v, [t(N, 128), t(N, 128), t(N, 128)], 4 * N * 128 * 128),
    ],
    ids=["chain", "sum", "slice", "diagonal", "scaling", "one-hot", "no softmax"],
)
def test_the_least_work_is_the_experts(reference, inputs, flops):
    _, written, plans = planned(reference, *inputs)
    assert sum(plans.count.work.matrix_flops.values()) == flops
    assert plans.count.work.bytes <= written.work.bytes


@pytest.mark.parametrize(
    ("reference", "inputs", "elements"),
    [
        (lambda x: x.sum(0), [t(1, N, D)], 2 * N * D),
        (lambda x: x @ torch.eye(D, dtype=x.dtype, device=x.device), [t(N, D)], 2 * N * D),
        (lambda x, w: x.repeat(N, 1) @ w, [t(1, D), t(D, D)], D + D * D + N * D),
        (
            lambda x, a, b: (y := x @ (a @ b), y[None].mean(0)),
            [t(N, D), t(D, R), t(R, D)],
            3 * N * D + 2 * D * R,
        ),
    ],
    ids=["a batch of one", "an identity", "a broadcast", "another output"],
)
def test_a_plan_writes_each_output_that_the_reference_writes(reference, inputs, elements):
    _, written, plans = planned(reference, *inputs)
    assert (plans.count or written).work.bytes == 2 * elements


@pytest.mark.parametrize(
    "mask",
    [
        lambda s: torch.full_like(s, -math.inf).triu(1),
        lambda s: torch.empty_like(s).fill_(-math.inf).triu_(1),
        lambda s: (torch.ones_like(s) * -math.inf).triu(1),
        lambda s: torch.full_like(s, -math.inf, dtype=torch.float64).float().triu(1),
    ],
)
def test_an_infinity_is_not_multiplied_by_a_masks_zeros(mask):
    def reference(q, k, v):
        scores = q @ k.T
        return ((scores + mask(scores)).softmax(-1) @ v)[-4:]

    inputs = [randn(256, 64, dtype=torch.float32) for _ in range(3)]
    _, _, plans = planned(reference, *inputs)
    assert error_of(plans.least, reference, inputs) < 1e-5
    # The last four queries see 253 to 256 keys.
    assert sum(plans.count.work.matrix_flops.values()) == 4 * 64 * sum(range(253, 257))


def test_a_plan_reads_a_tensor_that_was_assigned_a_number():
    def reference(x, a, b):
        y = x.clone()
        y[0] = 0
        return y @ (a @ b)

    inputs = [randn(*sizes, dtype=torch.float64) for sizes in ((1, 512), (512, 4), (4, 512))]
    version, _, plans = planned(reference, *inputs)
    assert not version.faults
    assert not plans.least.called_with_inputs(plans.least.program.function())(*inputs)[0].any()


@pytest.mark.parametrize(
    "between",
    [
        lambda w: w.to(torch.float8_e4m3fn).to(w.dtype),
        lambda w: (w * 8).round() / 8,
        lambda w: w.to(torch.int8).to(w.dtype),
        torch.relu,
    ],
)
def test_no_order_moves_past_a_rounding_or_a_nonlinearity(between):
    _, _, plans = planned(lambda x, a, b: x @ between(a @ b), t(N, D), t(D, R), t(R, D))
    assert (plans.fastest, plans.least) == (None, None)


def test_a_product_of_weights_alone_stays_in_the_timed_call_and_in_the_floor():
    _, _, plans = planned(lambda x, a, b: x @ a @ b, t(16 * N, 256), t(256, N), t(N, 256))
    assert plans.count.work.matrix_flops == {"bf16": 2 * 256 * N * 256 + 2 * 16 * N * 256 * 256}
    assert (
        plans.least.program.source.split("def prepare(device):")[1].lstrip().startswith("def run")
    )


def test_a_graph_too_large_to_search_is_left_alone_and_says_so():
    def reference(x, w):
        for _ in range(6500):
            x = x.relu()
        return (x @ w).sum(1)

    _, _, plans = planned(reference, randn(256, 256), randn(256, 256))
    assert (plans.is_too_large, plans.least) == (True, None)


@pytest.mark.parametrize(
    ("reference", "make", "call"),
    [
        (
            lambda x, w, at: torch.einsum("ti,tio->to", x, w[at]),
            lambda: (randn(256, 64), randn(4, 64, 128), torch.randint(4, (256,))),
            "torch._grouped_mm",
        ),
        (
            lambda x, w: w @ F.unfold(x, 3, padding=1),
            lambda: (randn(2, 16, 32, 32), randn(8, 144)),
            "F.conv2d",
        ),
        (
            lambda x, y: (x[:, None] - y).square().sum(-1),
            lambda: (randn(256, 64), randn(256, 64)),
            "@",
        ),
    ],
    ids=["gathered weights", "windows", "distances"],
)
def test_a_plan_takes_torchs_best_call_and_is_right_in_16_bits(reference, make, call):
    _, _, plans = planned(reference, *make())
    assert call in plans.fastest.program.source.partition("def run")[2]
    assert error_of(plans.fastest, reference, make()) < 0.01


def products_in(version):
    return sum(bool(step.matrix_flops) for step in version.graph.live_steps())


def test_products_that_share_an_operand_become_one():
    def reference(x, a, b, c):
        return (x @ a).sigmoid() * (x @ b) + x @ c

    inputs = randn(2048, 32), randn(32, 16), randn(32, 16), randn(32, 16)
    version = merged(version_of(reference, inputs, False))
    assert products_in(version) == 1
    assert error_of(version, reference, inputs) < 0.01


def test_a_batched_product_gets_operands_that_it_need_not_copy():
    def reference(x, a, b):
        return torch.einsum("ikc,jkc->ijc", (x @ a).sigmoid(), x @ b)

    inputs = randn(32, 32, 16), randn(16, 16), randn(16, 16)
    version = laid_out(version_of(reference, inputs, False))
    [batched] = [step for step in version.graph.steps if step.name == "bmm"]
    assert all(1 in each.value.strides[1:] for each in batched.operands)
    assert error_of(version, reference, inputs) < 0.01


def test_a_reduction_writes_in_the_order_that_it_reads():
    def reference(x):
        return x.permute(0, 3, 1, 2).max(-1).values

    inputs = (randn(4, 32, 8, 16),)
    version = laid_out(version_of(reference, inputs, False))
    assert [e.writes[0].shape for e in version.graph.steps if e.name == "amax"] == [(4, 32, 16)]
    assert error_of(version, reference, inputs) == 0


def by_assignment(x, w):
    out = torch.empty(len(x), len(w), w.shape[-1], dtype=x.dtype)
    for at in range(len(w)):
        out[:, at] = (x @ w[at]).tanh()
    return out


def by_adding_up(x, w):
    total = torch.zeros(len(x), w.shape[-1], dtype=x.dtype)
    for each in w:
        total += (x @ each).tanh()
    return total


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, w: torch.cat([(x @ each).tanh() for each in w], -1),
        lambda x, w: sum((x @ each).tanh() for each in w),
        by_assignment,
        by_adding_up,
    ],
)
def test_a_loop_of_independent_turns_becomes_one_turn(reference):
    inputs = randn(8, 16, dtype=torch.float64), randn(5, 16, 16, dtype=torch.float64)
    version = rolled(version_of(reference, inputs, False))
    assert products_in(version) == 1
    assert error_of(version, reference, inputs) < 1e-12


def test_a_recurrence_stays_a_loop():
    def reference(x, w):
        return torch.stack([x := (x @ each).tanh() for each in w])

    assert rolled(version_of(reference, (randn(8, 16), randn(5, 16, 16)), False)) is None


def line_of(function, later=0):
    return f"line {function.__code__.co_firstlineno + later} of test_plans.py"


def test_zeros_that_only_the_data_shows_put_the_floor_in_doubt():
    def reference(adjacent, x):
        return adjacent @ x

    [found] = waste(reference, (torch.rand(256, 256) < 0.02).float(), torch.randn(256, 64))
    assert found.raises_floor
    assert found.text.endswith(f"of the matrix FLOPs multiply by zeros, in {line_of(reference, 1)}")
    assert not waste(reference, torch.randn(256, 256).relu(), torch.randn(256, 64))
    assert not waste(reference, torch.randn(256, 256).tril(), torch.randn(256, 64))


def test_a_large_intermediate_is_named_with_its_line_and_its_size():
    def reference(x, y):
        return (x[:, None] - y).abs().amax(-1)

    [found] = waste(reference, t(N, 64), t(N, 64))
    assert (
        found.text == f"{line_of(reference, 1)} makes a 2.15 GB tensor, 62 times the task's bytes"
    )
    assert not found.raises_floor


def test_scores_that_a_call_never_stores_are_no_waste():
    assert not waste(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *(t(8, N, 64) for _ in range(3)))


def test_windows_that_are_copied_for_a_product_are_named():
    def reference(q, k):
        return q[:, 1:] @ torch.cat([k[:, :-1], k[:, 1:]], 2).mT

    [found] = waste(reference, t(8, 64, 4, 256), t(8, 64, 4, 256))
    assert found.text.startswith(f"{line_of(reference, 1)} copies overlapping windows")
    assert not waste(lambda q, k: q @ torch.cat(k.chunk(2, -1)[::-1], -1).mT, *[t(8, 4, D)] * 2)


def test_the_plans_of_meta_tensors_are_those_of_real_ones():
    def reference(x, a, b):
        return x @ (a @ b)

    real = randn(512, 256), randn(256, 4), randn(4, 256)
    works = [planned(reference, *e)[2].count.work for e in (real, [x.to(META) for x in real])]
    assert works[0] == works[1]


def test_a_gradient_is_no_reducible_work():
    spec = runpy.run_path(str(ROOT / "scripts/benchmarks/algebra/attn_grad.py"))
    inputs = spec["make_inputs"](**spec["CPU_SHAPE"], dtype=torch.bfloat16, device="cpu")
    assert reducible_work(spec["reference"], inputs) is None
