"""`bench`, the frames, and the example notebook."""

import time

import pytest
import torch

import harness
from tests.kit import ROOT


def test_bench_counts_a_closures_tensors_and_logs_nothing(tmp_path):
    a, b = torch.randn(64, 32), torch.randn(32, 16)
    before = torch.get_rng_state()
    run = harness.bench(lambda: a @ b)
    assert run.metrics["flops"] == 2 * 64 * 32 * 16
    assert run.metrics["bytes"] == 4 * (64 * 32 + 32 * 16 + 64 * 16)
    assert run.headroom == run.time_us / run.floor_us
    assert (run.run_id, list(tmp_path.iterdir())) == ("", [])
    assert torch.equal(before, torch.get_rng_state())


def test_a_reference_gives_the_work_and_the_right_answer():
    def opaque(x, factor):
        time.sleep(0.002)
        return torch.from_numpy(x.numpy() * factor)

    x = torch.randn(1000)
    right, wrong = (harness.bench(opaque, x, f, reference=lambda x, _: x + x) for f in (2, 3))
    assert (right.metrics["bytes"], right.time_us > 2000) == (8000, True)
    assert (wrong.time_us, wrong.tags["bench.status"], wrong.passed) == (None, "wrong", False)
    with pytest.raises(harness.BadInput, match="return its result"):
        harness.bench(lambda x: None, x)


def test_logged_benches_are_compared_and_shown_as_text(cli):
    def sleeper(delay):
        def scale(x):
            time.sleep(delay)
            return x * 2

        scale.__name__ = "a<b>c"
        return harness.bench(scale, torch.ones(8), log=True)

    old, new = sleeper(0.01), sleeper(0.2)  # a busy machine wakes a sleeper up to 15 ms late
    assert list(harness.compare(old, new)["change"]) == ["slower"]
    assert "a&lt;b&gt;c" in new._repr_html_()
    assert cli("show", new.run_id).status == 0
    assert cli("replay", new.run_id).refused("no Spec")


def test_a_sweep_from_python_takes_lists(cli):
    frame = harness.sweep(
        task="gemm", hardware="b200", shape={"m": range(1, 3)}, incumbent=["eager", "library"]
    )
    assert (list(frame["shape.m"]), set(frame["incumbent"])) == ([1, 2], {"eager,library"})


@pytest.mark.integration
def test_the_example_notebook_runs(cli):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    shown = [
        out["data"] for cell in notebook.cells for out in cell.get("outputs", ()) if "data" in out
    ]
    assert len(shown) == 4
    assert all("<table" in each["text/html"] for each in shown)


@pytest.mark.gpu
def test_on_a_gpu_bench_reads_what_the_command_line_does(cli):
    time_us = cli("task=softmax", "incumbent=library", "--json").run["metrics"]["time_us"]
    x = torch.randn(2048, 131072, dtype=torch.bfloat16, device="cuda")
    assert harness.bench(torch.softmax, x, -1).time_us == pytest.approx(time_us, rel=0.01)
