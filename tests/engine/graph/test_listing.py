"""The graph as people read it, and what becomes of a fault in the harness's own code."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from harness.engine.graph import obstacles
from harness.engine.graph.counting import count_version, version_of
from harness.engine.graph.patterns import softmax
from harness.engine.graph.patterns.attention import backends
from harness.engine.graph.recording import record
from tests.engine.graph.counts import count_work
from tests.engine.trials.test_rewritten import SQUARED, WITH_LSE
from tests.kit import TASK, artifacts_of

NORMED = """
del work
def make_inputs(n, *, dtype, device): return torch.randn(8, 16), torch.randn(16, 4)
def reference(x, w):
    y = torch.nn.functional.layer_norm(x, [16])
    x.exp()
    return y @ w
"""
FIRST = len(TASK.splitlines()) + 5


@pytest.mark.parametrize("hardware", ["cpu", "b200"])
def test_a_run_keeps_each_operator_with_its_line_its_work_and_its_pattern(
    cli, quick, task_file, hardware
):
    words = task_file(NORMED)
    run = (quick(*words) if hardware == "cpu" else cli(*words, "hardware=b200", "--json")).run
    assert run["tags"]["patterns"] == "layer_norm,fp32 product"
    _, norm, unused, product, answer = (artifacts_of(run) / "graph.txt").read_text().splitlines()
    assert norm.split()[:3] == [f"mine.py:{FIRST}", "native_layer_norm", f"{7 * 8 * 16}"]
    assert norm.split()[4:6] == ["layer_norm", "x0:fp32[8,16]"]
    assert (unused.split()[0], unused.split()[4]) == (f"mine.py:{FIRST + 1}", "(unused)")
    moved = 4 * (8 * 16 + 16 * 4 + 8 * 4)
    assert product.split()[:4] == [f"mine.py:{FIRST + 2}", "mm", "1,024", f"{moved}"]
    assert answer.endswith("fp32[8,4]")


def test_a_task_that_needs_its_data_is_listed_when_it_is_timed(quick):
    run = quick("task=paged_decode", "task.shape={batch:3,seq_kv:40}").run
    assert run["tags"]["patterns"] == "ragged attention"
    assert "paged_decode.py:" in (artifacts_of(run) / "graph.txt").read_text()


def test_a_users_tag_of_that_name_stands(trial, task_file):
    assert trial(*task_file(NORMED), "tags.patterns=mine").tags["patterns"] == "mine"


def test_a_backward_step_has_the_line_of_its_forward_step():
    def reference(x):
        with torch.enable_grad():
            y = x.requires_grad_().sin()
            return torch.autograd.grad(y.sum(), x)

    x = torch.randn(4)
    lines = {step.name: step.line for step in record(lambda: reference(x), (x,), False).steps}
    assert (
        lines["cos"] == lines["sin"] == f"test_listing.py:{reference.__code__.co_firstlineno + 2}"
    )


def test_counting_leaves_the_graph_as_it_was():
    q, mask = torch.randn(1, 1, 8, 8), torch.full((8, 8), -torch.inf).triu(1)
    version = version_of(lambda q: F.scaled_dot_product_attention(q, q, q, mask), (q,), False)
    graph, counts = version.graph, [count_version(version).work.matrix_flops for _ in range(2)]
    assert counts == [{"fp32": 4 * 8 * 36}] * 2
    assert graph.steps[0].matrix_flops == 4 * 8 * 64
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.steps[0].matrix_flops = 0


@pytest.mark.slow
def test_a_pattern_that_stays_as_it_is_is_named_with_its_line(trial, task_file):
    warnings = trial(*task_file(SQUARED), "incumbent=[eager,rewritten]").tags["warnings"]
    assert f"Its attention at mine.py:{len(TASK.splitlines()) + 7} could not" in warnings


@pytest.mark.parametrize("where", ["writer", "source"])
def test_a_typo_in_a_writer_is_a_failure_with_a_traceback(
    trial, task_file, monkeypatch, capsys, where
):
    def with_a_typo(block, *_):
        return block.lett("out", "q") if where == "writer" else (block.let("out", "qq"),) * 2

    monkeypatch.setattr(backends, "masked", with_a_typo)
    run = trial(*task_file(WITH_LSE), "incumbent=[eager,rewritten]")
    assert (
        run.tags["rewritten.status" if where == "writer" else "rewritten.sdpa.status"] == "failed"
    )
    assert "incumbent_failed" in run.caveats
    assert "Traceback" in capsys.readouterr().err


def test_a_fault_in_looking_for_a_pattern_costs_only_certainty(monkeypatch, capsys):
    monkeypatch.setattr(softmax, "find", lambda graph, steps: {}["typo"])
    x = torch.randn(4, 4)
    with pytest.raises(KeyError):
        count_work(torch.mm, (x, x), False)
    monkeypatch.delenv(obstacles.DEBUG)
    count = count_work(torch.mm, (x, x), False)
    assert (count.patterns, count.work.estimated) == (("fp32 product",), True)
    assert "the pattern softmax (KeyError" in count.doubts[0]
    assert "Traceback" in capsys.readouterr().err
