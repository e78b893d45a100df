"""A user's kernel takes the same forms as a candidate, as an incumbent and in `bench`."""

import functools
from pathlib import Path

import pytest
import torch

import harness
from harness.engine.live.writing import text_of

BRIEF = {"hardware": "cpu", "timer": {"max_s": 0.02, "min_samples": 3}, "incumbent": "none"}
SOURCE = "def run(x):\n    return x * 2\n"
DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")]
SQUARE = "def reference(x): return x * x\n"
FUNCTION = """
import time, torch
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep(0.03)
        ctx.save_for_backward(FACTOR * x)
        return x * x
    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient
def through(x): return Square.apply(x)
def explicit(x, gradient): return FACTOR * x * gradient
FACTOR = 2
"""


def local_lambda():
    factor = 2
    return lambda x: torch.mul(x, factor)


def in_a_package():
    Path("mine").mkdir()
    Path("mine/__init__.py").write_text("")
    Path("mine/ops.py").write_text("from .sums import twice as double\n")
    Path("mine/sums.py").write_text("def twice(x): return x + x\n")
    return "mine.ops:double"


FORMS = {
    "source": lambda: SOURCE,
    "closure": local_lambda,
    "partial": lambda: functools.partial(torch.mul, other=2),
    "module": in_a_package,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_form_serves_in_each_role(cli, task_file, form):
    kernel = FORMS[form]()
    settings = BRIEF | {"incumbent": {"extra": {"mine": kernel}}}
    run = harness.measure(*task_file(), "incumbent=none", candidate=kernel, **settings)
    assert (run.tags["candidate.status"], run.tags["mine.status"]) == ("ok", "ok"), run.tags
    assert cli("replay", run.run_id, "--json").run["tags"]["candidate.status"] == "ok"
    benched = harness.bench(kernel, torch.randn(64), reference=lambda x: 2 * x)
    assert benched.tags["bench.status"] == "ok"


def test_an_installed_candidate_has_its_version_logged(quick, task_file):
    task = task_file("def reference(x): return x.relu()\n")
    tags = quick(*task, "candidate=torch.nn.functional:relu").run["tags"]
    assert (tags["candidate.status"], tags["candidate.version"]) == (
        "ok",
        f"torch {torch.__version__}",
    )


@pytest.mark.slow
def test_a_local_triton_kernel_is_written_with_all_that_it_uses(cli, task_file):
    import triton
    import triton.language as tl

    block = 256

    @triton.jit
    def twice(x, y, size: tl.constexpr):
        at = tl.program_id(0) * size + tl.arange(0, size)
        tl.store(y + at, 2 * tl.load(x + at))

    def launch(x):
        twice[(len(x) // block,)](x, y := torch.empty_like(x), block)
        return y

    [run] = harness.gate(*task_file(), launch, **BRIEF)
    assert (run.params["candidate"], run.tags["candidate.status"]) == ("launch", "ok")


def test_a_callable_that_has_no_source_is_refused():
    weight = torch.ones(3)
    with pytest.raises(harness.BadInput, match="uses weight, and a Tensor has no source"):
        text_of(lambda x: x * weight)
    with pytest.raises(harness.BadInput, match="wrapped in a call"):
        text_of(torch.no_grad()(local_lambda()))


def test_a_gate_takes_a_callable_shapes_and_a_headroom(cli, task_file):
    shapes = [{"n": 8}, {"n": 16}]
    runs = harness.gate(
        *task_file(), local_lambda(), shapes=shapes, gate={"headroom": 1e9}, **BRIEF
    )
    assert [(run.params["shape.n"], run.tags["gate"]) for run in runs] == [
        ("8", "pass"),
        ("16", "pass"),
    ]
    with pytest.raises(AssertionError, match=r"n=8 fp32\. Gate: fail: .* 1\.5 times the floor"):
        harness.gate(
            *task_file(), local_lambda(), shapes=shapes[:1], gate={"headroom": 1.5}, **BRIEF
        )


@pytest.mark.slow
def test_a_sweep_of_arguments_names_the_best_for_each_shape(cli, task_file):
    waits = "time.sleep(0.004 * (block != len(x)))"
    Path("k.py").write_text(f"import time\ndef run(x, block):\n    {waits}\n    return x * 2\n")
    words = "candidate=k.py", "candidate.args.block=8,16", "task.shape.n=8,16", "timer.max_s=0.02"
    said = cli("-m", *task_file(), "incumbent=none", "hardware=cpu", *words).out
    assert "n=8 fp32: k with block=8, at" in said
    assert "n=16 fp32: k with block=16, at" in said


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["Square", "through", "explicit"])
def test_a_backward_pass_is_judged_with_its_saved_tensors(judge, device, name):
    words = "task.backward=true", f"incumbent.extra.mine=k.py:{name}", f"hardware={device}"
    run = judge(FUNCTION, *words, task=SQUARE, name=f"k.py:{name}").run
    assert (run["tags"]["candidate.status"], run["tags"]["mine.status"]) == ("ok", "ok"), run[
        "tags"
    ]
    assert max(run["metrics"][f"{each}.time_us"] for each in ("candidate", "mine")) < 30_000


def test_a_signature_that_does_not_tell_is_a_candidates_backward_and_an_incumbents_forward(judge):
    text = "def run(x, *rest): return 2 * x * rest[0]\ndef forward(*given): return given[0] ** 2\n"
    words = "task.backward=true", "incumbent.extra.mine=k.py:forward"
    tags = judge(text, *words, task=SQUARE, name="k.py").run["tags"]
    assert (tags["candidate.status"], tags["mine.status"]) == ("ok", "ok")


@pytest.mark.slow
def test_both_passes_are_judged_together(judge):
    words = "task.phase=train", "incumbent=eager", "incumbent.extra.mine=k.py:Square"
    run = judge(FUNCTION, *words, task=SQUARE, name="k.py:Square").run
    assert min(run["metrics"][f"{each}.time_us"] for each in ("candidate", "mine")) > 30_000
    # It reads the input and the gradient, and writes the output and the input's gradient.
    assert (run["metrics"]["bytes"], run["tags"]["eager.status"]) == (4 * 1024 * 4, "ok")


@pytest.mark.parametrize("passes", ["task.backward=true", "task.phase=train"])
def test_a_wrong_gradient_is_wrong(judge, passes):
    tags = judge(FUNCTION + "FACTOR = 3\n", passes, task=SQUARE, name="k.py:Square").run["tags"]
    assert "Every element is 1.5 times too large" in tags["candidate.where"]


def test_a_forward_pass_cannot_see_the_gradient(judge):
    peeking = """
import gc, torch
def run(x):
    seen = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == x.shape]
    new = [t for t in seen if t.data_ptr() != x.data_ptr() and not t.any()]
    print("hidden", len(new), file=open("seen", "a"))
    return x * x
"""
    assert judge(peeking, "task.backward=true", task=SQUARE).run["tags"]["candidate.status"] == "ok"
    assert Path("seen").read_text().splitlines()[0] == "hidden 1"


def test_parameters_named_as_the_sizes_are_a_factorys_but_not_as_a_regions_inputs(judge):
    reason = judge("def run(n): return lambda x: x * 2").run["tags"]["candidate.reason"]
    assert "Add candidate.factory=true" in reason
    region = """
SHAPE = {"x0": [1024]}
def make_inputs(*, dtype, device, **shape):
    return (torch.randn(shape["x0"], dtype=dtype, device=device),)
del work
"""
    assert judge("def run(x0): return x0 * 2", task=region).run["tags"]["candidate.status"] == "ok"
