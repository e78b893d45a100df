import importlib
import math
from pathlib import Path

import pytest
import torch

from harness.core.request import TaskRequest
from harness.engine.tasks import catalogue
from harness.engine.tasks.catalogue import (
    attention,
    builtin_sources,
    catalogue_names,
    gated_delta,
    rope,
    top_p,
    topk,
)
from harness.engine.tasks.loading import tasks_of
from harness.engine.tasks.shapes import resolve_shape
from harness.engine.tensors import torch_dtype
from tests.engine.graph.counts import count_work

ATTENTION = "task=attention task.shape={batch:2,heads:4,seq:8,head_dim:16"


@pytest.mark.parametrize(
    ("words", "flops", "moved"),
    [
        ("task=gemm task.shape={m:2,n:3,k:5}", 2 * 2 * 3 * 5, (10 + 15 + 6) * 2),
        ("task=gemm task.shape={m:2,n:3,k:5} task.dtype=int8", 60, 10 + 15 + 6 * 4),
        ("task=softmax task.shape={rows:3,cols:7} task.dtype=fp32", 5 * 21, 2 * 21 * 4),
        ("task=rmsnorm task.shape={rows:3,cols:7}", 4 * 21, (21 + 7 + 21) * 2),
        ("task=swiglu task.shape={rows:3,cols:7}", 5 * 21, 3 * 21 * 2),
        ("task=cross_entropy task.shape={rows:3,vocab:7}", 4 * 21, 21 * 2 + 3 * 8 + 3 * 2),
        ("task=topk task.shape={rows:3,cols:7,k:2}", 21, 21 * 2 + 6 * 2 + 6 * 8),
        (ATTENTION + "}", 8 * 64 * (4 * 16 + 5), 4 * 8 * 8 * 16 * 2),
        (ATTENTION + ",causal:true}", 8 * 36 * 69, 4 * 8 * 8 * 16 * 2),
        (ATTENTION + ",kv_heads:1}", 8 * 64 * 69, (2 * 8 + 2 * 2) * 8 * 16 * 2),
        # The eight queries see 3, 4, … 10 of the ten keys.
        (ATTENTION + ",seq_kv:10,causal:true}", 8 * 52 * 69, 2 * 8 * (8 + 10) * 16 * 2),
    ],
)
def test_work(trial, words, flops, moved):
    metrics = trial(*words.split(), "hardware=b200").metrics
    assert (metrics["flops"], metrics["bytes"]) == (flops, moved)


@pytest.mark.parametrize(
    "words",
    [
        "task=gemm task.shape={m:64,n:48,k:256}",
        "task=gemm task.shape={m:64,n:48,k:256} task.dtype=int8",
        "task=softmax task.shape={rows:4,cols:4096} task.dtype=fp16",
        "task=rmsnorm task.shape={rows:4,cols:512} task.dtype=fp64",
        "task=cross_entropy task.shape={rows:16,vocab:1000}",
        "task=topk task.shape={rows:4,cols:4096,k:50}",
        ATTENTION + ",kv_heads:2,causal:true}",
        ATTENTION + ",seq_kv:20,causal:true} task.dtype=fp32",
    ],
)
def test_each_library_call_agrees_with_its_reference(trial, words):
    tags = trial(*words.split(), "incumbent=[eager,library]").tags
    assert (tags["eager.status"], tags["library.status"]) == ("ok", "ok"), tags


def test_attention_in_slices_is_attention():
    torch.manual_seed(0)
    inputs = attention.make_inputs(1, 4, 2, 2000, 6000, 2, True, dtype=torch.float32, device="cpu")
    expected, whole = attention.library(*inputs), torch.full_like(inputs[0], torch.nan)
    parts = list(attention.slices(*inputs))
    for index, part in parts:
        whole[index] = attention.reference(*part)
    assert len(parts) == 4
    torch.testing.assert_close(whole, expected)


def test_topk_accepts_either_index_of_a_tie_but_not_one_twice():
    inputs = torch.tensor([[1.0, 3.0, 3.0]]), 2
    expected = topk.reference(*inputs)

    def check(indices):
        return topk.check((expected[0], torch.tensor([indices])), expected, inputs)

    assert check([1, 2]) is check([2, 1]) is None
    assert check([1, 1]) == "an index is used twice"
    assert check([0, 1]) == "an index does not point at its value"


def test_tf32_has_its_peak_exactly_where_it_is_allowed(cli):
    words = "task=gemm", "task.dtype=fp32", "hardware=a100_sxm_80gb", "--json"
    floors = [
        run["metrics"]["floor_us"] for run in cli("-m", *words, "task.allow_tf32=null,true").lines
    ]
    assert floors == pytest.approx([2 * 8192**3 / 19.5e6, 2 * 8192**3 / 156e6])


def test_no_library_call_is_guessed_for_a_built_in_task(trial):
    tags = trial("task=swiglu", "task.shape={rows:8,cols:8}", "incumbent=[eager,library]").tags
    assert tags["library.status"] == "skipped"
    assert tags["library.reason"] == "the task has no library call"


# A task that is not here is tested at its CPU_SHAPE.
SMALL = {
    **dict.fromkeys(["softmax", "rmsnorm", "swiglu", "layernorm", "add_rmsnorm"], "rows:8,cols:64"),
    **dict.fromkeys(["gemm", "gemm_epilogue"], "m:8,n:16,k:32"),
    **dict.fromkeys(["gemm_fp8", "gemm_int8"], "m:32,n:16,k:64"),
    "attention": "batch:1,heads:4,kv_heads:2,seq:16,head_dim:16,causal:true",
    "cross_entropy": "rows:8,vocab:64",
    "topk": "rows:8,cols:64,k:3",
    "rope": "batch:2,seq:9,heads:3,head_dim:16",
    "batched_gemm": "batch:3,m:8,n:16,k:32",
    "grouped_gemm": "tokens:50,experts:3,n:16,k:32",
    "decode_attention": "batch:2,heads:4,kv_heads:2,seq_kv:24,head_dim:16",
    "mla_decode": "batch:2,heads:4,seq_kv:24,latent:16,rope:8",
    "linear_cross_entropy": "rows:8,hidden:32,vocab:64",
    "embedding": "tokens:8,vocab:64,hidden:16",
    "paged_decode": "batch:3,heads:4,kv_heads:2,seq_kv:21,page:4,head_dim:16",
    "ragged_prefill": "batch:3,heads:4,kv_heads:2,seq:21,head_dim:16",
    "moe": "tokens:64,experts:4,k:2,hidden:32,inner:16",
    "gemm_fp8_block": "m:32,n:256,k:256",
    "top_p": "rows:32,vocab:64",
    "gated_delta": "batch:2,seq:150,heads:2,head_dim:16",
}
MODULES = {
    name: importlib.import_module(f"{catalogue.__name__}.{name}") for name in catalogue_names()
}
BOTH_WAYS = [
    *((name, False) for name in MODULES),
    *((name, True) for name, module in MODULES.items() if hasattr(module, "backward_work")),
]


def small(name):
    """Returns the overrides for a built-in task at a small shape.

    `task.name=` says what the task's YAML does, and spares Hydra a composition for each task.
    """
    return f"task.name={name}", f"task.shape={{{SMALL.get(name, '')}}}"


@pytest.mark.parametrize("name", MODULES)
def test_the_default_shape_passes_the_audit_on_an_h100(trial, name):
    assert trial(f"task.name={name}", "hardware=h100_sxm").tags["size"] == "ok"


# The reference of this one does more than the rule needs.
@pytest.mark.parametrize(("name", "backward"), [w for w in BOTH_WAYS if w[0] != "gated_delta"])
def test_declared_work_is_what_the_reference_is_seen_to_do(name, backward):
    [task] = tasks_of(builtin_sources(name), TaskRequest(name, backward=backward), Path())
    # Which rows an expert gets depends on the values.
    device, sizes = ("cpu", task.cpu_shape) if name == "moe" else ("meta", {})
    shape = resolve_shape(task.shape, sizes)
    declared = task.work(**shape, dtype=torch_dtype(task.dtype))
    inputs = task.inputs(shape, task.dtype, torch.device(device), 0)
    counted = count_work(task.reference, inputs, False, backward).work
    elements = math.prod(list(shape.values())[:2])
    # The reference stores the scores. The other two read what the forward pass has saved.
    more = {"attention": 5 / 4}.get(name, 1) if backward else 1
    saved = {"add_rmsnorm": -4 * elements, "gemm_epilogue": 2 * elements}.get(name, 0) * backward
    assert declared.get("matrix_flops", 0) == more * sum(counted.matrix_flops.values())
    assert declared["bytes"] == pytest.approx(counted.bytes + saved, rel=2e-4)


def assert_agreement(name, tags):
    library = "ok" if hasattr(MODULES[name], "library") else "skipped"
    assert (tags["eager.status"], tags["library.status"]) == ("ok", library), tags
    assert "incumbent_failed" not in tags.get("caveats", ""), tags


@pytest.mark.parametrize(("name", "backward"), BOTH_WAYS)
def test_each_task_runs_and_its_library_agrees(trial, name, backward):
    words = *small(name), f"task.backward={backward}", "incumbent=[eager,library]"
    assert_agreement(name, trial(*words).tags)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "backward"), BOTH_WAYS)
def test_on_a_gpu_its_library_agrees_and_is_not_under_the_floor(quick, name, backward):
    words = f"task={name}", f"task.backward={backward}", "hardware=auto"
    done = quick(*words, "incumbent=[eager,library]")
    if done.refused("has no fp8"):
        pytest.skip("this card lacks the precision")
    assert_agreement(name, done.run["tags"])
    assert done.run["metrics"]["headroom"] > 0.97


def test_rope_turns_each_pair_as_a_complex_number_would():
    x, cos, sin = rope.make_inputs(2, 5, 3, 8, dtype=torch.float64, device="cpu")
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.complex(cos, sin)[:, None]
    torch.testing.assert_close(
        rope.reference(x, cos, sin), torch.cat([turned.real, turned.imag], -1)
    )


def test_the_delta_rule_in_chunks_is_the_rule_token_by_token_and_has_its_work():
    def by_token(q, k, v, g, beta):
        state, answers = q.new_zeros(2, 3, 8, 8), []
        for t in range(q.shape[1]):
            state, key = state * g[:, t, :, None, None].exp(), k[:, t, :, None]
            state = state + key.mT @ (beta[:, t, :, None, None] * (v[:, t, :, None] - key @ state))
            answers.append((q[:, t, :, None] @ state)[:, :, 0] / 8**0.5)
        return torch.stack(answers, 1)

    inputs = gated_delta.make_inputs(2, 70, 3, 8, dtype=torch.float32, device="cpu")
    torch.testing.assert_close(gated_delta.reference(*inputs), by_token(*inputs))
    counted = count_work(by_token, inputs, False, False).work
    declared = gated_delta.work(2, 70, 3, 8, dtype=torch.float32)
    assert declared["matrix_flops"] == sum(counted.matrix_flops.values())
    assert declared["bytes"] == counted.bytes


@pytest.mark.parametrize("draw", [top_p.reference, top_p.library])
def test_top_p_keeps_the_token_that_crosses_p_and_none_after(draw):
    torch.manual_seed(0)
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4)
    shares = draw(logits, 0.8).bincount(minlength=4) / len(logits)
    assert shares.tolist() == pytest.approx([0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9], abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("p", "status"), [("p", "ok"), ("1.0", "wrong"), ("p - 0.2", "wrong")])
def test_the_judge_holds_a_sampler_to_its_p(quick, p, status):
    Path("own.py").write_text(
        f"from {top_p.__name__} import library\nrun = lambda x, p: library(x, {p})"
    )
    words = "task=top_p", "task.shape={rows:64,vocab:64}", "incumbent=none", "candidate=own.py"
    assert quick(*words).run["tags"]["candidate.status"] == status
