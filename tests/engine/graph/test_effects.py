"""Work that leaves no ordinary result, and would otherwise be counted as zero."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.engine.graph.test_counting import count, t, work

CPU = torch.device("cpu")


def matrix_flops(reference, *inputs):
    return sum(work(reference, *inputs).matrix_flops.values())


@pytest.mark.parametrize(
    "reference",
    [
        F.linear,
        lambda x, w: torch.einsum("mk,nk->mn", x, w).softmax(-1),
        lambda x, w: F.conv1d(x[..., None], w[..., None]),
        lambda x, w: F.layer_norm(x, [64]) @ w.T,
    ],
)
def test_inference_mode_changes_no_count(reference):
    inputs = t(32, 64), t(48, 64)
    assert work(torch.inference_mode()(reference), *inputs) == work(reference, *inputs)
    assert matrix_flops(reference, *inputs) == 2 * 32 * 48 * 64


def test_gradients_that_are_left_in_grad_are_work():
    @torch.enable_grad()
    def reference(x, w):
        loss = (x @ w.requires_grad_()).square().sum()
        loss.backward()
        return loss.detach()

    counted = work(reference, t(32, 64), t(64, 48))
    assert counted.matrix_flops == {"bf16": 2 * 2 * 32 * 48 * 64}
    assert counted.bytes == 2 * (32 * 64 + 2 * 64 * 48 + 1)


def test_a_mask_is_counted_in_attentions_gradient():
    def gradients(is_causal):
        @torch.enable_grad()
        def reference(*qkv):
            q, k, v = qkv = [each.detach().requires_grad_() for each in qkv]
            hidden = torch.ones(64, 64, dtype=torch.bool).triu(1 if is_causal else 64)
            out = (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v
            return torch.autograd.grad(out, qkv, q.detach())

        return matrix_flops(reference, *(t(2, 64, 16) for _ in range(3)))

    # The scores, and the gradients of the weights and of each input.
    assert gradients(is_causal=False) == 5 * 2 * 2 * 64 * 64 * 16
    assert gradients(is_causal=True) == pytest.approx(5 * 2 * 2 * 64 * 65 / 2 * 16)


@pytest.fixture
def _eight_devices():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", FakeStore(), rank=0, world_size=8)
    yield
    dist.destroy_process_group()


def all_reduce(x):
    dist.all_reduce(y := x * 2)
    return y


def all_gather(x):
    dist.all_gather(y := [torch.empty_like(x) for _ in range(8)], x)
    return y


@pytest.mark.usefixtures("_eight_devices")
@pytest.mark.parametrize(("reference", "sent"), [(all_reduce, 2 * 7 / 8), (all_gather, 7)])
def test_a_collective_sends_bytes_over_the_link(reference, sent):
    assert count(reference, torch.ones(1024), device=CPU).work.link_bytes == sent * 4096


def test_an_operator_whose_effect_is_not_known_makes_the_work_an_estimate():
    library = torch.library.Library("harness_tests", "DEF")
    library.define("launch(Tensor x) -> ()")
    library.impl("launch", lambda x: None, "CPU")

    def reference(x):
        torch.ops.harness_tests.launch(x)
        return x * 2

    counted = count(reference, torch.ones(8), device=CPU)
    assert counted.work.estimated
    assert "launch" in counted.doubts[0]


def test_eigh_grows_with_the_cube():
    small, large = (work(torch.linalg.eigh, t(n, n, dtype=torch.float32)) for n in (64, 128))
    assert small.flops > 64**3
    assert large.flops == pytest.approx(8 * small.flops, rel=0.05)


def test_a_product_of_fp4_counts_both_numbers_of_each_byte():
    def reference(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.bfloat16)

    packed = [t(n, 64, dtype=torch.float4_e2m1fn_x2) for n in (128, 256)]
    scales = [t(n * 8, dtype=torch.float8_e4m3fn) for n in (128, 256)]
    assert work(reference, *packed, *scales).matrix_flops == {"fp4": 2 * 128 * 256 * 128}
