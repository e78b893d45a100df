"""What a run says of a reference that does more than it must."""

import dataclasses
import re

import pytest

from harness.engine.tasks.loading import load_task
from harness.engine.timing.devices import open_device
from harness.engine.trials import bench
from harness.engine.trials.incumbents import time_incumbents
from tests.inline import H100, spec_for
from tests.kit import ROOT, artifacts_of

ALGEBRA = ROOT / "scripts/benchmarks/algebra"
CHAIN = """
SHAPE, DTYPE = {"n": 512}, "bf16"
def make_inputs(n, *, dtype, device):
    return [torch.randn(*each, dtype=dtype) for each in ((n, n), (n, 4), (4, n))]
def reference(x, a, b):
    return x @ (a @ b)
"""
COUNTED = CHAIN + "del work\n"
DECLARED = CHAIN + "work = lambda n, dtype: {'matrix_flops': 2 * n**3, 'bytes': 4 * n * n}\n"
MASKED_AND_REPEATED = """
del work
SHAPE, DTYPE = {"n": 512}, "bf16"
def make_inputs(n, *, dtype, device):
    return [torch.randn(rows, 64, dtype=dtype, device=device) / 4 for rows in (n, n, n, 1, 64)]
def reference(q, k, v, row, w):
    scores = q @ k.T
    hidden = torch.full_like(scores, -torch.inf).triu(1)
    return ((scores + hidden).softmax(-1) @ v)[-4:].clone(), row.repeat(len(q), 1) @ w
"""
SPARSE = """
del work
def make_inputs(n, *, dtype, device):
    return (torch.rand(256, 256) < 0.02).float(), torch.randn(256, 256)
def reference(adjacent, x):
    return adjacent @ x
"""


@pytest.mark.slow
def test_the_plan_gives_the_floor_and_is_timed_and_kept(quick, task_file):
    run = quick(*task_file(COUNTED), "incumbent=[eager,rewritten]").run
    assert run["metrics"]["flops"] == 4 * 512 * 512 * 4
    assert run["metrics"]["flops_as_written"] == 2 * 512**3 + 2 * 512 * 512 * 4
    assert run["tags"]["rewritten.plan.status"] == "ok"
    assert "waste" not in run["tags"]
    assert "def run" in (artifacts_of(run) / "code/rewritten.plan.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")])
def test_a_plan_with_an_infinite_mask_and_a_repeated_row_is_right(quick, task_file, device):
    words = f"hardware={device}", "incumbent=rewritten"
    run = quick(*task_file(MASKED_AND_REPEATED), *words).run
    plans = [key for key in run["tags"] if re.fullmatch(r"rewritten\.plan\w*\.status", key)]
    assert "ok" in [run["tags"][key] for key in plans], run["tags"]
    assert run["metrics"]["flops"] < run["metrics"]["flops_as_written"] / 10
    # Four queries, the keys and the values, a row and its weights, and both outputs.
    elements = 64 * (4 + 2 * 512 + 1 + 64 + 4 + 512)
    assert run["metrics"]["bytes"] == 2 * elements


def test_a_cheaper_order_that_was_not_timed_makes_the_headroom_an_upper_bound(trial, task_file):
    run = trial(*task_file(COUNTED))
    assert "upper_bound" in run.caveats
    assert "of mine.py has a cheaper order" in run.tags["waste"]


def test_declared_work_wins_with_a_warning(trial, task_file):
    run = trial(*task_file(DECLARED), "hardware=h100_sxm")
    assert run.metrics["flops"] == 2 * 512**3
    assert "avoidable_work" in run.caveats
    assert "The declared work gives the floor, though line" in run.tags["warnings"]


def test_a_run_with_avoidable_work_never_says_that_little_is_left(cli, task_file):
    words = *task_file(SPARSE), "incumbent=eager", "timer.max_s=0.01", "hardware=cpu"
    printed = " ".join(cli(*words).out.split())
    assert all(each in printed for each in ("avoidable_work", "multiply by zeros", "at least"))
    assert "little" not in printed.lower()


@pytest.mark.parametrize(
    ("text", "status"), [(SPARSE, "ok"), (SPARSE.replace("0.02", "1"), "skipped")]
)
def test_quick_does_not_stop_at_a_t4_that_is_in_doubt(tmp_path, task_file, text, status):
    slow = dataclasses.replace(H100, flops_per_s=dict.fromkeys(H100.flops_per_s, 1e3))
    words = "incumbent=quick", "incumbent.names=[eager,autocast]"
    spec, device = spec_for([*task_file(text), *words], tmp_path), open_device("cpu")
    task = load_task(spec, tmp_path, device.torch_device)
    _, second = time_incumbents(task, spec, device, slow, [].append).outcomes
    assert ("T4 already" in (second.reason or "")) == (status == "skipped")


def test_an_audit_has_the_least_work_and_the_waste_without_data(cli):
    lora, edges = cli("audit", ALGEBRA / "lora.py", ALGEBRA / "edge_conv.py", "--json").lines
    assert lora["metrics"]["flops"] < lora["metrics"]["flops_as_written"] / 2
    assert "edge_conv.py makes a 671 MB tensor" in edges["tags"]["waste"]
    assert "upper_bound" in edges["tags"]["caveats"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["attn_grad", "keypad", "latent_decode", "moe_gather", "mahalanobis"]
)
def test_a_spec_from_a_public_project_is_rewritten_and_in_no_doubt(trial, name):
    run = trial("task=file", f"task.path={ALGEBRA / name}.py", "incumbent=rewritten")
    assert run.tags["rewritten.status"] == "ok"
    assert not {"upper_bound", "avoidable_work"} & set(run.caveats)


def test_several_folders_are_all_audited(cli, task_file):
    task_file(name="one/a.py"), task_file(name="two/b.py")
    assert [each["params"]["task"] for each in cli("audit", "one", "two", "--json").lines] == [
        "a",
        "b",
    ]


def test_a_product_that_the_plan_drops_still_sets_the_error_bound(tmp_path, task_file, monkeypatch):
    summed = COUNTED + "def reference(x, a, b): return (x @ x).sum(1)"
    spec, device, asked = spec_for(task_file(summed), tmp_path), open_device("cpu"), []
    assert not spec.work.matrix_flops
    on_tf32 = dataclasses.replace(spec.work_as_written, matrix_flops={"tf32": 1})
    spec = dataclasses.replace(spec, work_as_written=on_tf32)
    real = bench.Oracle
    monkeypatch.setattr(bench, "Oracle", lambda *given: asked.append(given[4]) or real(*given))
    time_incumbents(load_task(spec, tmp_path, device.torch_device), spec, device, H100, [].append)
    assert asked == [True]
