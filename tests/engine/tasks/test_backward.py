from pathlib import Path

import pytest

GEMM = "task=gemm", "task.shape={m:8,n:16,k:32}", "task.backward=true"
SLOW_FORWARD = "def reference(x):\n    time.sleep(0.05)\n    return x * x\n"
CONVOLUTION = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3)
    def forward(self, x):
        return self.conv(x)
def get_inputs(): return [torch.randn(2, 3, 7, 7)]
def get_init_inputs(): return []
"""


def test_only_the_backward_pass_is_timed(trial, task_file):
    run = trial(*task_file(SLOW_FORWARD), "task.backward=true")
    assert run.metrics["time_us"] < 50_000
    assert (run.tags["work"], run.metrics["bytes"]) == ("counted", 3 * 1024 * 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")])
@pytest.mark.slow
def test_a_compiled_gradient_can_be_run_again_and_again(quick, device):
    words = "task=rmsnorm", "task.shape={rows:8,cols:64}", "task.backward=true"
    tags = quick(*words, "incumbent=autocast", f"hardware={device}").run["tags"]
    assert tags["autocast.status"] == "ok", tags


def test_a_models_gradient_is_counted_and_covers_its_weights(trial):
    Path("p.py").write_text(CONVOLUTION)
    words = "task=file", "task.path=p.py", "task.backward=true", "incumbent=[eager,library]"
    metrics = trial(*words).metrics
    x, weight, out = 2 * 3 * 7 * 7, 4 * 3 * 3 * 3, 2 * 4 * 5 * 5
    assert metrics["flops"] == 2 * (2 * out * 27)
    assert metrics["bytes"] == 4 * (2 * x + 2 * weight + out + 4)


def test_the_library_call_of_a_loaded_task_is_found_for_its_gradient_too(trial):
    words = "task=expr", "task.expr=x.float().softmax(-1).to(x.dtype)", "task.inputs={x:[8,64]}"
    tags = trial(*words, "task.backward=true", "incumbent=library").tags
    assert (tags["library.status"], tags["library.call"]) == ("ok", "softmax(x, -1)")


@pytest.mark.parametrize(("second", "status"), [("dc.T @ a", "ok"), ("b", "wrong")])
def test_a_candidate_gets_the_outputs_gradients_after_the_inputs(quick, second, status):
    Path("k.py").write_text(f"def run(a, b, dc): return dc @ b, {second}")
    assert quick(*GEMM, "candidate=k.py").run["tags"]["candidate.status"] == status


def test_a_gradient_is_not_compared_with_its_forward_pass(cli, quick):
    ids = [quick(*words).run["run_id"] for words in (GEMM, GEMM[:2])]
    assert cli("compare", *ids).refused("task.backward")


@pytest.mark.parametrize(
    "words", ["task=topk", "task=expr task.expr=x.argmax(-1) task.inputs={x:[4,4]}"]
)
def test_a_task_without_a_gradient_is_refused(quick, words):
    assert quick(*words.split(), "task.backward=true").refused("gradient")


CAUSAL = """
del work
DTYPE = "bf16"
def make_inputs(n, *, dtype, device):
    return [torch.randn(1, 16, 512, 128).to(dtype) for _ in "qkv"]
def library(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
def reference(q, k, v):
    return library(q.float(), k.float(), v.float()).to(q.dtype)
def forgetful(q, k, v):
    kept = torch.arange(512)[:, None] != 400
    return library(torch.where(kept, q, q.detach()), k, v)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("call", "status"), [("library", "ok"), ("forgetful", "wrong")])
def test_flash_attentions_causal_gradient_passes_unless_it_lacks_a_small_row(
    trial, task_file, call, status
):
    words = "task.backward=true", "incumbent=library", f"task.library={call}", "timer.calls=1"
    assert trial(*task_file(CAUSAL), *words).tags["library.flash.status"] == status
