"""Where the kernels that won a ranking are used."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F

from harness.engine.graph.patterns._operation import OperationKernel
from harness.engine.kernels.libraries import library_named
from harness.engine.swapping import kernels
from tests.cli.test_rank import LLAMA
from tests.engine.swapping.models import WIDTH, Regions, blocks, use_of

pytestmark = pytest.mark.slow
close = torch.testing.assert_close


@pytest.fixture
def library(monkeypatch):
    """Gives Liger a norm that runs on a CPU."""
    norm = OperationKernel(lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps))
    own = dataclasses.replace(library_named("liger"), kernels={"rms_norm": norm})
    monkeypatch.setattr(kernels, "library_named", lambda name: own)


def calls_at(folder, kernel, sizes, has_gradients=False):
    """Returns the kernel's calls for each length, in a model that was ranked at 16."""
    model = blocks()
    regions = Regions(folder, model, torch.randn(2, 16, WIDTH))
    fast, calls = regions.optimize(copy.deepcopy(model), norm_1=kernel), []
    for size in sizes:
        x = torch.randn(2, size, WIDTH)
        with torch.set_grad_enabled(has_gradients):
            close(fast(x), model(x))
        calls.append(use_of(fast, "norm_1").calls - sum(calls))
    return calls, fast.forward.report()


@pytest.mark.usefixtures("_without_inductor", "library")
def test_a_librarys_kernel_for_rows_serves_all_but_much_smaller_sizes(tmp_path):
    assert calls_at(tmp_path, "liger", [16, 40, 3, 4, 2, 17])[0] == [2, 2, 0, 2, 0, 2]


@pytest.mark.usefixtures("_without_inductor")
def test_a_tuned_kernel_serves_the_ranked_size_whenever_it_comes(tmp_path):
    calls, said = calls_at(tmp_path, "max_autotune", [16, 20, 30, 16])
    assert calls == [2, 0, 0, 2]
    assert "since it won at others" in said


@pytest.mark.usefixtures("_without_inductor")
def test_a_tuned_kernel_is_left_out_where_gradients_are_needed(tmp_path):
    with pytest.warns(RuntimeWarning, match="it has no backward pass of its own"):
        assert calls_at(tmp_path, "max_autotune", [16], has_gradients=True)[0] == [0]


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [False, True])
def test_ligers_kernels_train_a_model(tmp_path, graph):
    pytest.importorskip("liger_kernel")
    model, x = blocks().cuda(), torch.randn(2, 16, WIDTH, device="cuda")
    regions = Regions(tmp_path, model, x)
    fast = regions.optimize(copy.deepcopy(model), graph, norm_1="liger", swiglu_1="liger")
    for _ in range(4):
        x = torch.randn_like(x)
        for each in (model, fast):
            each(x).square().sum().backward()
    close(*([e.grad for e in each.parameters()] for each in (fast, model)), rtol=1e-3, atol=1e-3)
    assert [(bool(use.backward_calls), use.faults) for use in fast.forward.uses()] == [
        (True, ())
    ] * 2


@pytest.mark.gpu
def test_with_cuda_graphs_a_llama_generates_the_same_and_keeps_earlier_outputs(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("liger_kernel")
    config = transformers.LlamaConfig.from_dict(LLAMA | {"num_hidden_layers": 1})
    model = transformers.AutoModelForCausalLM.from_config(config).cuda().eval()
    prompts = torch.randint(1, 500, (4, 2, 32), device="cuda")
    regions = Regions(tmp_path, model, prompts[0])
    fast = regions.optimize(copy.deepcopy(model), graph=True, swiglu_1="liger")
    with torch.no_grad():
        close(*([each(e).logits for e in prompts] for each in (fast, model)), rtol=1e-3, atol=1e-3)
    for prompt in prompts:
        tokens = (e.generate(prompt, do_sample=False, max_new_tokens=5) for e in (fast, model))
        assert torch.equal(*tokens)
    assert use_of(fast, "swiglu_1").calls
