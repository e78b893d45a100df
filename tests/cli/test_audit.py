import csv
import io
import os
import re
import subprocess
from pathlib import Path

import pytest

from harness.config.points import points_of
from harness.core.request import default_request
from tests.kit import ROOT, eventually, is_running, lean_python, start, write_grader

GEMM = """
GRADER_SHAPES = [(8192, 8192, 8192)]
def canonical_work(m, n, k): return 2 * m * n * k
def _mk(m, n, k, seed): return torch.randn(m, k).half(), torch.randn(k, n).half()
def _ref(a, b): return a.float() @ b.float()
"""


@pytest.fixture
def folder():
    write_grader("big-gemm", unit="TFLOP/s", more=GEMM)
    write_grader("dist-reduce", rows=2**16)
    write_grader("norm", rows=2**15, encoding="utf-8-sig", newline="\r\n")
    write_grader("tiny", rows=2**13)
    write_grader("_template", more="def (")
    path = write_grader("mega") / "tests/verify_env.py"
    path.write_text(path.read_text().replace("canonical_work", "latency_model"))


def by_task(done):
    return {line["params"]["task"]: line for line in done.lines}


def test_a_folder_is_sized_on_an_h200(bare, folder):
    path = write_grader("no-maker") / "tests/verify_env.py"
    path.write_text(path.read_text().replace("canonical_work", "model").replace("_mk", "build"))
    done = bare("audit", "--json", "--link-gbps=400")
    runs = by_task(done)
    assert runs.pop("mega")["tags"]["work"] == "counted"
    assert (done.status, runs.pop("no-maker")["tags"]["status"]) == (0, "not_applicable")
    assert {name: run["metrics"]["floor_us"] for name, run in runs.items()} == pytest.approx(
        {"big-gemm": 2**40 / 989e6, "dist-reduce": 2**30 / 400e3}
        | {"norm": 2**29 / 4.8e6, "tiny": 2**27 / 4.8e6}
    )
    assert [run["tags"]["size"] for run in runs.values()] == ["ok", "ok", "marginal", "too_small"]
    # 200 µs are 960 MB, and a row moves 16,384 bytes.
    assert (runs["tiny"]["tags"]["grow.dim"], runs["tiny"]["metrics"]["grow.size"]) == (
        "rows",
        58594,
    )
    assert runs["tiny"]["metrics"]["grow.bytes"] == 58594 * 16384
    assert not Path(".harness").exists()


def test_named_tasks_checks_and_formats(cli, folder):
    assert cli("audit", "norm", "big-gemm", "--check").status == 0
    assert cli("audit", ".", "tiny", "--check").status == 1
    assert cli("audit", "nrom").refused("Did you mean norm")
    assert "rows 8192 → 58594, in 960 MB" in cli("audit", "tiny").out
    [row] = csv.DictReader(io.StringIO(cli("audit", "tiny", "--csv", "--hardware=B200").out))
    assert (row["task"], float(row["floor_us"])) == ("tiny", pytest.approx(2**27 / 8e6))


def test_a_logged_audit_is_a_sweep(cli, folder):
    logged = cli("audit", "--log", "--json").lines
    assert cli("show", logged[0]["tags"]["sweep"], "--json").lines == logged
    assert logged[-1]["metrics"]["grow.size"] == 58594
    assert "mega" in cli("show", logged[0]["tags"]["sweep"]).out


@pytest.mark.slow
def test_no_task_affects_another(bare, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)  # above every helper
    bodies = {
        "a-hangs": "__import__('time').sleep(600)",
        "b-exits": "__import__('os')._exit(0)",
        "c-crashes": "__import__('os').abort()",
        "d-patches": "print('{}'); torch.Tensor.softmax = None",
        "e-own-helper": "import helper; return helper.N",
        "f-own-helper": "import helper; return helper.N",
    }
    for index, (name, body) in enumerate(bodies.items()):
        write_grader(name, more=f"def canonical_work(rows, cols):\n    {body}\n    return 1e9\n")
        Path(name, "tests/helper.py").write_text(f"N = {index}e9")
    write_grader("g-sound")
    done = bare("audit", "--json", "--timeout-s=3")
    runs = list(by_task(done).values())
    assert (done.status, [run["tags"]["status"] for run in runs[:3]]) == (1, ["failed"] * 3)
    assert [run["metrics"]["bytes"] for run in runs[3:]] == [1e9, 4e9, 5e9, 4 * 32 * 4096]
    assert runs[-1]["metrics"]["flops"] == 5 * 32 * 4096


@pytest.mark.slow
def test_an_interrupted_audit_leaves_no_process():
    body = "open('draft', 'w').write(str(os.getpid())); os.rename('draft', 'pid'); time.sleep(600)"
    write_grader("slow", more=f"import os, time\ndef canonical_work(rows, cols): {body}\n")
    launcher = start("audit", "--timeout-s=600")
    try:
        assert eventually(Path("pid").exists)
        launcher.terminate()
        assert launcher.wait(30) == 130
    finally:
        launcher.kill()
        launcher.communicate()
    assert eventually(lambda: not is_running(Path("pid").read_text()), 10)


def test_callers_without_hydra_get_the_configs_defaults():
    composed = points_of([])[0].request
    assert vars(default_request()) | {"task": composed.task} == vars(composed)


def script(name, *words):
    """Where nothing but torch is installed."""
    python = Path("_lean/bin/python") if Path("_lean").exists() else lean_python("_lean")
    variables = {key: text for key, text in os.environ.items() if key != "PYTHONPATH"}
    command = [python, ROOT / f"scripts/{name}.py", *words]
    return subprocess.run(command, capture_output=True, text=True, env=variables)


@pytest.mark.slow
def test_audit_sizes_prints_the_lines_that_other_tools_parse(folder):
    write_grader("broken", more="GRADER_SHAPES = [1 / 0]\n")
    done = script("audit_sizes")
    lines = done.stdout.splitlines()
    assert re.fullmatch(
        r"broken {29}audit failed: ZeroDivisionError: .*division by zero", lines.pop(1)
    )
    assert lines.pop(2).startswith("mega                               n/a  (it has no")
    assert done.returncode == 1
    assert [(line[:35], line[35:]) for line in lines] == [
        ("big-gemm".ljust(35), "TFLOP/s  max   1099.5 GFLOP   roofline   1570.7 us"),
        ("dist-reduce".ljust(35), "GB/s     max     1.00 GiB [link]   roofline  20000.0 us"),
        ("norm".ljust(35), "GB/s     max     0.50 GiB   roofline    104.2 us  <- marginal"),
        ("tiny".ljust(35), "GB/s     max     0.12 GiB   roofline     26.0 us  <-- TOO SMALL"),
    ]


@pytest.mark.slow
def test_headroom_writes_a_journal_that_can_be_imported(bare, move_to):
    grader = write_grader("norm") / "tests/verify_env.py"
    printed = script("headroom", grader).stdout
    number = r"\d+\.\d"
    assert re.fullmatch(
        rf"HEADROOM shape=\(32, 4096\) metric=GB/s\n"
        rf"HEADROOM roofline={number}us eager={number}us compiled={number}us\n"
        rf"HEADROOM best=({number})us  headroom={number}\dx  tier=T\d\n",
        printed,
    )
    move_to("laptop")
    run = bare("import", "../.harness", "--json").run
    assert f"best={run['metrics']['time_us']:.1f}us" in printed


@pytest.mark.slow
def test_headroom_on_another_layout_and_roofline():
    Path("verify_env.py").write_text("def grade(): pass\n")
    done = script("headroom", "verify_env.py")
    assert (done.returncode, done.stdout) == (0, "HEADROOM: unsupported grader layout\n")
    printed = script("roofline", "--flops=1e6", "--bytes=1e9", "--dtype=fp32").stdout
    read = float(re.search(r"read bandwidth: (\d+)", printed)[1])
    floor_us = float(re.search(r"bound: memory  floor: (\S+)", printed)[1])
    assert 1e6 / floor_us == pytest.approx(read, abs=0.51, rel=0.001)


def test_a_size_is_suggested_for_a_reference_that_loops_over_it(cli, task_file):
    more = """
SHAPE = {"batch": 2}
del work
def make_inputs(batch, *, dtype, device):
    return torch.randn(batch, 1000)
def reference(x):
    return torch.stack([row * 2 for row in x])
"""
    task_file(more, "loops/looping.py")
    [line] = cli("audit", "loops", "--hardware", "h100_sxm", "--json").lines
    # 200 µs at 3.35 TB/s are 670 MB, and each row moves 8 kB.
    assert line["metrics"]["grow.size"] == pytest.approx(83750, abs=1)
