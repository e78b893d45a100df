"""A real kernel's resources and counters become its limit."""

import shutil

import pytest

from tests.kit import ROOT, artifacts_of

pytestmark = pytest.mark.gpu

SLOW = ROOT / "scripts/benchmarks/slow"
TASK = "task=file", f"task.path={SLOW / 'task.py'}", "timer.max_s=0.05"
ROWS = "task.shape={op:softmax,rows:2048,cols:32768}"


@pytest.mark.parametrize(
    ("kernel", "code"),
    [
        (("in_triton.py:spills",), "_whole_row.ptx"),
        (("in_cuda.py", "candidate.args.limit=spills"), "whole_row.sass"),
    ],
    ids=["triton", "cuda"],
)
def test_spills_are_found_without_counters(cli, kernel, code):
    words = f"candidate.path={SLOW / kernel[0]}", *kernel[1:]
    run = cli(*TASK, ROWS, *words, "incumbent=eager", "--json").run
    metrics, tags = run["metrics"], run["tags"]
    assert tags.get("candidate.limits", "").startswith("spills"), tags
    assert (metrics["candidate.own_pct"], metrics["candidate.tensor_cores"]) == (100, 0)
    assert metrics["candidate.spill_bytes"] > 256 > metrics["eager.registers"] > 0
    assert (artifacts_of(run) / "code/candidate" / code).stat().st_size > 1000


def test_a_candidate_that_only_calls_torch_shows(judge):
    metrics = judge("run = lambda x: x * 2", "hardware=auto").run["metrics"]
    assert metrics["candidate.own_pct"] == 0
    assert 0.5 < metrics["reachable_us"] < 1.1 * metrics["candidate.time_us"]


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_counters_show_that_torchs_softmax_reads_a_long_row_three_times(cli):
    shape = "task.shape={op:softmax,rows:1024,cols:131072}"
    run = cli(*TASK, shape, "incumbent=eager", "counters=true", "--json").run
    if "may not read" in (warnings := run["tags"].get("warnings", "")):
        pytest.skip(warnings)
    assert run["metrics"].get("eager.dram_read_bytes") == pytest.approx(3 * 2**29, rel=0.1), (
        warnings
    )
    assert run["tags"]["eager.limits"] == "rereads"
    assert (artifacts_of(run) / "counters/eager.ncu-rep").exists()
