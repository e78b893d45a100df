import contextlib
import os
import pty
import xml.etree.ElementTree
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import harness
from tests.kit import BRIEF, QUICK, TINY, artifacts_of, mlflow_client


def test_a_run_reaches_mlflow_under_the_documented_names(bare):
    run = bare(*QUICK, *TINY, "label=try3", "seed=7", "--json").run
    stored = mlflow_client().get_run(run["run_id"])
    assert (stored.info.status, stored.info.run_name) == ("FINISHED", "softmax rows=8 cols=64 bf16")
    assert (stored.data.params, stored.data.metrics) == (run["params"], run["metrics"])
    expected = {"task": "softmax", "dtype": "bf16", "shape.rows": "8", "hardware": "cpu"}
    expected |= {"incumbent": "eager", "timer": "wall", "seed": "7", "label": "try3"}
    assert run["params"].items() >= (expected | {"torch": torch.__version__}).items()
    metrics = run["metrics"]
    assert metrics["headroom"] == pytest.approx(metrics["eager.time_us"] / metrics["floor_us"])
    assert (metrics["bytes"], metrics["shape.cols"]) == (2 * 8 * 64 * 2, 64)
    assert run["tags"].items() >= {"status": "ok", "best": "eager", "size": "too_small"}.items()
    assert "cpu" in run["tags"]["caveats"].split(",")
    assert {each.path for each in mlflow_client().list_artifacts(run["run_id"])} == {
        *("spec.json", "measurement.json", "environment.json", "roofline.svg", "sources"),
        *("trace.json", "graph.txt"),
    }
    assert list(Path().iterdir()) == [Path(".harness")]


def test_the_terminal_gives_the_tier_its_caveats_and_the_id(cli):
    done = cli(*QUICK, *TINY)
    run_id = cli("runs", "--json").run["run_id"]
    assert all(text in done.out for text in ("T1, headroom", "launch_bound", "eager alone", run_id))
    assert done.out in cli("show", run_id[:6]).out
    assert run_id[:8] in cli("runs").out


@pytest.mark.slow
def test_a_terminal_shows_a_sweeps_progress(cli):
    ours, theirs = pty.openpty()

    def screen():
        seen = b""
        with contextlib.suppress(OSError):  # the other end has closed
            while data := os.read(ours, 65536):
                seen += data
        os.close(ours)
        return seen

    with ThreadPoolExecutor() as pool, os.fdopen(theirs, "w") as terminal:
        shown = pool.submit(screen)
        with contextlib.redirect_stderr(terminal):
            done = cli("-m", *QUICK, *TINY, "seed=1,2,3", "timer.max_s=0.5")
    assert "3 points" in done.out
    assert b"of 3, about" in shown.result()


def test_a_projected_run_has_a_floor_but_no_time(cli):
    run = cli("task=gemm", "task.shape={m:4096,n:4096,k:4096}", "hardware=MI355X", "--json").run
    assert run["metrics"]["floor_us"] == pytest.approx(2 * 4096**3 / 2516.6e6)
    assert (run["tags"]["status"], run["tags"]["bound"]) == ("projected", "compute")
    assert not {"time_us", "headroom", "tier", "device"} & {
        *run["metrics"],
        *run["tags"],
        *run["params"],
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("task.shape.rows=0", "above zero"),
        ("task.shape.rows=-4", "above zero"),
        ("task.shape.rows=1.5", "whole number"),
        ("task.shape.rows=nan", "whole number"),
        ("task.shape.rows=true", "whole number"),
        ("task.shape.row=4", "Did you mean rows"),
        ("task.shape.rows=1e12", "of memory"),
        ("task.shape.rows=1e30", "cannot fit"),
        ("task=gemm task.dtype=fp8 hardware=a100_sxm_80gb", "has no fp8 peak"),
        ("task=gemm hardware=t4", "has no bf16 peak"),
        ("task=topk task.shape.k=9 task.shape.cols=8", "more than the 8 columns"),
        ("task=attention task.shape.kv_heads=3", "multiple of kv_heads"),
        ("task=file task.path=missing.py", "missing.py"),
        ("-m task.shape.rows=0,-1", "above zero"),
        ("--jsno", "--jsno"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(bare, words, cause):
    done = bare(*QUICK, *words.split())
    assert done.refused(cause), done.err
    assert not list(Path().iterdir())


def test_an_unknown_command_gets_the_nearest(bare):
    assert bare("compaer").refused("Did you mean compare")


def test_a_sweep_has_one_parent_and_outlives_a_bad_point(cli, quick):
    done = quick("-m", *TINY, "task.shape.rows=0,4,8", "task.dtype=fp32,bf17")
    statuses = [run["tags"]["status"] for run in done.lines]
    assert (done.status, statuses) == (1, ["failed", "failed", "ok", "failed", "ok", "failed"])
    [parent] = {run["tags"]["sweep"] for run in done.lines}
    client = mlflow_client()
    assert {client.get_parent_run(run["run_id"]).info.run_id for run in done.lines} == {parent}
    assert client.get_run(parent).data.tags["error"] == "4 of 6 points failed"
    assert len(cli("runs", "--json").lines) == 7
    assert cli("show", parent, "--json").lines == done.lines
    assert "Did you mean bf16" in cli("show", parent).out


def test_users_text_stays_text(cli, task_file):
    name = "<b>[red]&\"x'"
    run = cli(*BRIEF, *task_file(name=f"{name}.py"), "experiment=it's", "--json").run
    assert xml.etree.ElementTree.parse(artifacts_of(run) / "roofline.svg").find(
        "{*}title"
    ).text == (f"{name} n=1024 fp32")
    assert name in cli("runs", "--experiment", "it's").out


@pytest.mark.slow
def test_runs_share_a_floor_until_the_ceilings_are_renewed(cli, quick):
    first, second = (quick(*TINY).run["metrics"]["memory_floor_us"] for _ in range(2))
    renewed = cli("calibrate", "--hardware=cpu", "--json").run["metrics"]
    assert {"read_gbps", "write_gbps", "copy_gbps", "bf16_tflops", "fp64_tflops"} < set(renewed)
    third = quick(*TINY).run["metrics"]["memory_floor_us"]
    assert first == second != third == pytest.approx(2048 / renewed["read_gbps"] / 1e3)


def test_the_python_interface(cli):
    shape = {"m": 8, "n": 8, "k": 16}
    run = harness.measure(
        *QUICK, task="gemm", shape=shape, dtype=torch.float32, incumbent=["library"], label="a, 'b'"
    )
    assert (run.tier, run.tags["best"], run.params["label"]) == ("T1", "library", "a, 'b'")
    frame = harness.load_runs()
    assert frame[["run_id", "dtype", "shape.k", "headroom"]].to_numpy().tolist() == [
        [run.run_id, "fp32", 16, run.headroom]
    ]
    assert run.to_dict() == cli("show", run.run_id, "--json").run
    with pytest.raises(harness.BadInput, match="Did you mean gemm"):
        harness.measure(task="gemn")


def test_an_empty_frame_can_be_filtered():
    assert harness.load_runs().query("tier == 'T1'").empty
