"""The incumbent `rewritten`, and what a run says where it could not be of use."""

import dataclasses
from pathlib import Path

import pytest

from harness.engine.tasks.loading import load_task
from harness.engine.timing.devices import open_device
from harness.engine.trials.incumbents import time_incumbents
from tests.inline import H100, spec_for
from tests.kit import ROOT, artifacts_of

SPECS = sorted((ROOT / "scripts/benchmarks/specs").glob("*.py"))
ATTENTION = """
DTYPE = "bf16"
del work
def make_inputs(n, *, dtype, device):
    return [torch.randn(2, 2, 64, 16, dtype=dtype) for _ in range(3)]
def reference(q, k, v):
    s = q.float() @ k.float().mT / 4
    return {}
"""
WITH_LSE = ATTENTION.format("(s.softmax(-1) @ v.float()).to(q.dtype), s.logsumexp(-1)")
SQUARED = ATTENTION.format("(s.softmax(-1) ** 2 @ v.float()).to(q.dtype)")
BRANCHING = ATTENTION.format("s.softmax(-1) @ v.float() * sum(e.item() for e in q[0, 0, 0])")


@pytest.mark.slow
@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_each_spec_is_rewritten_whole(trial, path):
    run = trial("task=file", f"task.path={path}", "incumbent=rewritten")
    assert run.tags["rewritten.status"] == "ok"
    assert "upper_bound" not in run.caveats


@pytest.mark.slow
def test_the_patterns_are_logged_and_the_code_is_kept(quick, task_file):
    done = quick(*task_file(WITH_LSE), "incumbent=rewritten")
    assert done.run["tags"]["rewritten.patterns"] == "attention"
    assert done.run["metrics"]["rewritten.time_us"] == done.run["metrics"]["time_us"]
    code = (artifacts_of(done.run) / "code/rewritten.sdpa.py").read_text()
    assert "_scaled_dot_product_flash_attention_for_cpu(q, k, v" in code


def test_a_run_in_too_wide_a_precision_is_an_upper_bound(cli, task_file):
    done = cli("hardware=cpu", "incumbent=eager", "timer.max_s=0.01", *task_file(WITH_LSE))
    assert all(text in done.out for text in ("headroom at most", "upper_bound", "Likely"))
    for name in ("report.md", "report.html"):
        cli("report", "--out", name)
        assert "at most" in Path(name).read_text()


def test_the_likely_time_lies_between_the_floor_and_the_best(trial, task_file):
    run = trial(*task_file(WITH_LSE))
    assert run.tags["untried"] == "bf16 product"
    assert run.floor_us <= run.metrics["likely_us"] <= run.time_us
    assert run.tags["likely_tier"] >= run.tier


@pytest.mark.slow
def test_a_rewrite_that_is_right_leaves_no_doubt(trial, task_file):
    run = trial(*task_file(WITH_LSE), "incumbent=[eager,rewritten]")
    assert "upper_bound" not in run.caveats
    assert not {"untried", "likely_tier"} & set(run.tags)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (SQUARED, "go through pow"),
        (BRANCHING, "reads its inputs' values in Python"),
    ],
)
@pytest.mark.slow
def test_a_pattern_that_could_not_be_rewritten_is_named(trial, task_file, text, why):
    run = trial(*task_file(text), "incumbent=[eager,rewritten]")
    assert "upper_bound" in run.caveats
    assert "incumbent_failed" not in run.caveats
    assert "attention" in run.tags["untried"].split(",")
    assert why in run.tags["warnings"]


def test_a_task_without_patterns_is_in_no_doubt(trial, task_file):
    run = trial(*task_file(), "incumbent=[eager,rewritten]")
    assert run.tags["rewritten.status"] == "skipped"
    assert "upper_bound" not in run.caveats


@pytest.mark.slow
def test_quick_skips_a_compile_whose_own_floor_is_above_the_best_time(tmp_path, task_file):
    # The fp32 products' 2**20 FLOPs take 10 s on this card.
    card = dataclasses.replace(H100, flops_per_s=H100.flops_per_s | {"fp32": 2**20 / 10})
    words = "incumbent=quick", "incumbent.names=[rewritten,max_autotune]", "task.floor_us=0.01"
    spec, device = spec_for([*task_file(WITH_LSE), *words], tmp_path), open_device("cpu")
    task = load_task(spec, tmp_path, device.torch_device)
    rewritten, tuned = time_incumbents(task, spec, device, card, [].append).outcomes
    assert (rewritten.status, tuned.status) == ("ok", "skipped")
    assert "fp32 products have a floor of 10,000,000 µs" in tuned.reason
