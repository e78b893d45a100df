"""`history`, `latest`, `compare --code` and `extract`, on real runs."""

import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.analysis.compare.code import code_difference
from tests.engine.trials.test_candidates import PROBLEM
from tests.kit import SLEEPER, TINY, lean_python, write_grader


@pytest.mark.slow
def test_history_names_the_commit_and_its_check_fails_until_the_fix(quick, cli, task_file):
    def night(delay, commit):
        Path("delay").write_text(str(delay))
        return quick(*task_file(SLEEPER), "timer.calls=2", f"tags.commit={commit}").run["run_id"]

    _, good, bad, _ = map(night, (0.01, 0.01, 0.2, 0.2), ("a1", "a2", "<b1>", "b2"))
    shown = cli("history", "--check")
    assert shown.status == 1
    assert "tags.commit: a2 → <b1>" in shown.out
    assert f"harness compare {good[:8]} {bad[:8]}" in shown.out
    assert "&lt;b1&gt;" in Path("history.html").read_text()
    assert cli("history", "--json").run["tags"]["eager.change"] == "slower"
    night(0, "c1")
    assert cli("history", "--check").status == 0
    assert list(harness.history()["change"]) == ["slower", "faster"]
    assert cli("history", "--since", "2999-01-01").refused("no timed runs")


def test_latest_counts_a_sweep_as_one(cli):
    single = cli("hardware=b200", "--json").run["run_id"]
    swept = cli("-m", "hardware=b200", "seed=1,2", "--json").lines
    assert cli("show", "latest", "--json").lines == swept
    assert cli("show", "latest~1", "--json").run["run_id"] == single
    assert cli("show", "latest~2").refused("has 2 runs and sweeps")


def test_a_difference_in_code_leaves_out_paths_and_hashes():
    def code(home, digest, size):
        text = f"# kernel path: /{home}/x.py\nload('/{home}/k/{digest}.so')\nkey = '{digest}'\n"
        return {"code/compile.py": f"{text}y = a/b/c * {size}\n".encode()}

    old = code("one", "c4k6" * 13, 64)
    assert not code_difference(old, code("two", "7e2w" * 13, 64))
    changed = code_difference(old, code("two", "7e2w" * 13, 32)).splitlines()
    assert [e for e in changed[2:] if e[0] in "+-"] == ["-y = a/b/c * 64", "+y = a/b/c * 32"]


@pytest.mark.slow
def test_real_generated_code_differs_only_where_the_compiler_did(quick, cli, task_file):
    for factor, cache in ((2, "warm"), (2, "cold"), (3, "warm")):
        quick(
            *task_file(f"reference = lambda x: x * {factor}"), "incumbent=compile", f"cache={cache}"
        )
    assert "code is the same" in cli("compare", "latest~2", "latest~1", "--code").out
    lines = cli("compare", "latest~1", "latest", "--code").out.splitlines()
    assert any(line.startswith("+") and "3.0" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "task=attention task.shape={heads:2,seq:32} task.dtype=fp32 incumbent=[eager,library]",
        "task=rmsnorm task.shape={rows:8,cols:64} task.backward=true incumbent=[eager,compile]",
        "task=file task.path=problem.py task.shape.features=24 task.dtype=bf16",
        "task=file task.path=split.py",
        "task=file task.path=graded",
        "task=attention task.shape={heads:2,seq:32} incumbent=[eager,rewritten]",
        "task=expr task.expr=A@A.T task.inputs={A:[8,n]} task.shape.n=4",
    ],
)
def test_an_extracted_file_runs_with_torch_alone_and_is_the_same_task(quick, cli, task_file, words):
    Path("problem.py").write_text(PROBLEM)
    write_grader("graded")
    Path("helper.py").write_text("def twice(x): return x + x\n")
    task_file("from helper import twice as reference\nif __name__ == '__main__': 1 / 0", "split.py")
    run = quick(*words.split()).run
    assert cli("extract", "latest", "--out", "alone/bug.py").status == 0
    Path("helper.py").unlink()
    printed = subprocess.check_output(
        [lean_python(Path("lean").absolute()), "bug.py"], cwd="alone", text=True
    )
    assert f"{round(run['metrics']['eager.time_us'], 2):,.1f} us in the run" in printed
    assert ("rewritten." in printed) == ("rewritten" in words)
    backward = [word for word in words.split() if "backward" in word]
    again = quick("task=file", "task.path=alone/bug.py", *backward).run
    for key in ("flops", "bytes"):
        assert again["metrics"][key] == run["metrics"][key]


def test_extract_overwrites_no_other_file_and_takes_no_sweep(quick, cli):
    quick(*TINY)
    Path("mine.py").write_text("precious")
    assert cli("extract", "latest", "--out", "mine.py").refused("exists")
    cli("-m", "hardware=b200", "seed=1,2")
    assert cli("extract", "latest").refused("is a sweep")


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["softmax", "gemm"])
def test_on_a_gpu_an_extracted_file_reads_the_runs_time(cli, task):
    time_us = cli(f"task={task}", "incumbent=library", "--json").run["metrics"]["time_us"]
    cli("extract", "latest", "--out", "bug.py")
    printed = subprocess.check_output([sys.executable, "bug.py"], text=True).splitlines()[-1]
    assert float(printed.split()[1].replace(",", "")) == pytest.approx(time_us, rel=0.03)
