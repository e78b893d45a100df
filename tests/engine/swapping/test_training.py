"""Gradients through a kernel."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine.regions.test_cutting import Of
from tests.engine.swapping.models import WIDTH, Block, Regions, blocks, opaque, rms, use_of

pytestmark = pytest.mark.slow
traced = pytest.mark.usefixtures("_without_inductor")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def with_backward(spoil=lambda x, given, gradient: gradient):
    """Returns a kernel with a backward pass of its own, and the list of its forward calls."""
    forwards = []

    class Rms(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            forwards.append(1)
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
            ctx.save_for_backward(x, weight, scale)
            return x * scale * weight

        @staticmethod
        def backward(ctx, given):
            x, weight, scale = ctx.saved_tensors
            normed, inner = x * scale, given * weight
            gradient = scale * (inner - normed * (inner * normed).mean(-1, keepdim=True))
            of_weight = (given * normed).sum((0, 1))
            return spoil(x, given, gradient), of_weight

    return Rms.apply, forwards


def trained_alike(folder, kernel, model=None, wrap=lambda e: e, device="cpu", graph=False):
    """Takes four steps with and without the kernel, and returns the kernel's use."""
    regions = Regions(folder, blocks().to(device), torch.randn(2, 8, WIDTH, device=device))
    model = (model or blocks()).to(device)
    fast = regions.optimize(copy.deepcopy(model), graph, norm_1=kernel)
    runs = [(wrap(each), torch.optim.SGD(each.parameters(), 0.1)) for each in (model, fast)]
    for rows in (8, 8, 8, 8) if graph else (8, 8, 5, 5):
        x, found = torch.randn(2, rows, WIDTH, device=device), []
        for run, optimiser in runs:
            leaf = x.clone().requires_grad_()
            optimiser.zero_grad()
            for scale in (1, 2):  # gradients add up
                (loss := run(leaf * scale).square().sum()).backward()
            optimiser.step()
            found.append([loss, leaf, leaf.grad, *(each.grad for each in run.parameters())])
        torch.testing.assert_close(*found, rtol=2e-3, atol=2e-3)
        fast.load_state_dict(model.state_dict())
    return use_of(fast, "norm_1")


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernels_own_backward_is_used_without_running_it_forward_again(tmp_path, device):
    kernel, forwards = with_backward()
    use = trained_alike(tmp_path, kernel, device=device)
    assert (use.calls, use.backward_calls, use.faults) == (16, 16, ())
    assert len(forwards) < 2 * 16  # the rest are checks


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_without_a_backward_gets_the_references(tmp_path, device):
    use = trained_alike(tmp_path, opaque(rms), device=device)
    assert (use.calls, use.backward_calls, use.faults) == (16, 0, ())


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [with_backward()[0], opaque(rms)], ids=["own", "reference"])
def test_training_works_with_cuda_graphs(tmp_path, kernel):
    use = trained_alike(tmp_path, kernel, device="cuda", graph=True)
    assert 0 < use.calls < 16  # the rest were replays
    assert not use.faults


@traced
def test_an_operator_with_no_formula_gets_the_references_backward_without_a_warning(tmp_path):
    operator = torch.library.custom_op(
        "tests::rms", rms, mutates_args=(), schema="(Tensor x, Tensor weight) -> Tensor"
    )
    use = trained_alike(tmp_path, operator)
    assert (use.calls, use.backward_calls, use.faults) == (16, 0, ())


@traced
def test_a_wrong_backward_gives_way_and_its_forward_stays(tmp_path):
    with pytest.warns(RuntimeWarning, match="in the backward pass.*its gradient has"):
        use = trained_alike(tmp_path, with_backward(lambda x, given, right: 1.1 * right)[0])
    assert (use.calls, use.backward_calls) == (16, 0)


@traced
def test_a_kernel_that_is_only_partly_differentiable_gets_the_references_backward(tmp_path):
    with pytest.warns(RuntimeWarning, match="in the backward pass"):
        use = trained_alike(tmp_path, lambda x, weight: rms(x.detach(), weight))
    assert use.backward_calls == 0


@traced
@pytest.mark.parametrize("position", [0, 1], ids=["its input", "the given gradient"])
def test_a_backward_that_writes_over_what_it_is_given_harms_nothing(tmp_path, position):
    def residual(first, second, x):
        return second(x + first.norm(x) * x)

    kernel = with_backward(lambda *tensors: tensors[position].data.copy_(tensors[2]))[0]
    use = trained_alike(tmp_path, kernel, Of(residual, Block(), Block()).requires_grad_())
    assert use.backward_calls
    assert not use.faults


@pytest.mark.parametrize("kernel", [with_backward()[0], opaque(rms)], ids=["own", "reference"])
def test_checkpointed_blocks_get_the_kernel(tmp_path, kernel):
    def noting(block, x):
        block.has_run = True  # as transformers' layers set Python state
        return block(x)

    def checkpointed(first, second, x):
        x = checkpoint(first, x, use_reentrant=False)
        return checkpoint(noting, second, x, use_reentrant=False)

    use = trained_alike(tmp_path, kernel, Of(checkpointed, Block(), Block()))
    assert use.calls == 2 * 16  # forward, and again for the backward pass
    assert not use.faults


@traced
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model_works(tmp_path, is_reentrant):
    def wrap(model):
        return Of(lambda inner, x: checkpoint(inner, x, use_reentrant=is_reentrant), model)

    assert trained_alike(tmp_path, with_backward()[0], wrap=wrap).backward_calls == 16


@traced
def test_the_models_own_functions_hooks_and_no_grad_are_kept(tmp_path):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, given):
            return -given

    def unusual(first, second, x):
        with torch.no_grad():
            fixed = second.norm(x)
        y = first(Reversed.apply(x))
        y.register_hook(lambda given: 3 * given)
        return second(y * fixed)

    use = trained_alike(tmp_path, with_backward()[0], Of(unusual, Block(), Block()))
    assert (use.calls, use.backward_calls) == (24, 16)


@traced
@pytest.mark.parametrize("kernel", [with_backward()[0], opaque(rms)], ids=["own", "reference"])
def test_a_result_that_the_model_then_writes_to_has_the_right_gradient(tmp_path, kernel):
    def writing(block, x):
        return block(block.norm(x).relu_())

    assert trained_alike(tmp_path, kernel, Of(writing, Block())).calls == 16


def step_with_ddp(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    (own := folder / str(rank)).mkdir()
    torch.manual_seed(rank)

    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    # Weights of 2 MB each fill a bucket, so Dynamo compiles the model in pieces.
    wide = nn.Linear(WIDTH, 16384), nn.Linear(16384, WIDTH)
    use = trained_alike(own, with_backward()[0], nn.Sequential(Block(), *wide, Block()), wrap)
    assert (use.calls, use.backward_calls) == (16, 16)
    dist.destroy_process_group()


@pytest.mark.integration
def test_two_processes_train_with_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(step_with_ddp, (tmp_path,), nprocs=2)
