"""Against a real Slurm with one node."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from scripts import services
from tests.kit import QUICK, ROOT, TINY, eventually, start

pytestmark = [pytest.mark.integration, pytest.mark.slow]

SLURM = "-m", "hydra/launcher=slurm"


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("submitit")
    if not (shutil.which("sbatch") and Path("/usr/sbin/slurmd").exists()):
        pytest.skip("needs Slurm")
    with services.slurm() as conf:
        yield conf


@pytest.fixture(autouse=True)
def _on_it(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))


def queue(state="all"):
    command = ["squeue", "-h", "-r", "-o%i", *([] if state == "all" else [f"--states={state}"])]
    return sorted(subprocess.run(command, capture_output=True, text=True).stdout.split())


def test_jobs_get_one_gpu_each_and_never_open_the_store(cli, steered, seen, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "hunter2-hunter2")
    spy = """
launcher = open(f"/proc/{os.getsid(0)}/stat").read().rpartition(")")[2].split()[1]
assert "sqlalchemy" not in open(f"/proc/{launcher}/maps").read()
assert b"hunter2" not in open(f"/proc/{launcher}/environ", "rb").read()
"""
    Path("mine.py").write_text(Path("mine.py").read_text() + spy)
    words = *steered, "incumbent=eager", "timer.max_s=0.01", "hydra.launcher.cpus_per_task=1"
    done = cli(*SLURM, *words, "task.shape.n=1,2,0")
    assert (done.status, "3 points on" in done.out, "above zero" in done.out) == (1, True, True)
    assert sorted((n, visible in ("0", "1")) for n, _, visible in seen()) == [
        ("1", True),
        ("2", True),
    ]
    assert len(cli("runs", "--json").lines) == 4


def test_a_cancelled_job_costs_only_its_own_point(cli, steered, seen):
    Path("hold-1").touch()
    words = *steered, *QUICK, "task.shape.n=1,2,3", "hydra.launcher.array_parallelism=1"
    launcher = start(*SLURM, *words, "--json")
    try:
        assert eventually(seen)
        subprocess.run(["scancel", queue("PD")[0]], check=True)
        subprocess.run(["scancel", queue("R")[0]], check=True)
        printed, said = launcher.communicate(timeout=180)
    finally:
        launcher.terminate()
    tags = [json.loads(line)["tags"] for line in printed.splitlines()]
    assert (launcher.returncode, [each["status"] for each in tags]) == (
        1,
        ["failed", "failed", "ok"],
    )
    assert ("Its log is" in tags[0]["error"], "before it began" in tags[1]["error"]) == (True, True)

    Path("hold-1").unlink()
    logs = len(list(Path(".harness/slurm").rglob("*.out")))
    assert cli(re.search(r"resume=\w+", said)[0]).status == 0
    assert len(list(Path(".harness/slurm").rglob("*.out"))) == logs + 2


def test_stopping_the_sweep_cancels_its_jobs(cli, steered, seen):
    Path("hold-1").touch()
    launcher = start(*SLURM, *steered, *QUICK, "task.shape.n=1", "seed=1,2,3")
    assert eventually(seen)
    launcher.send_signal(signal.SIGINT)
    assert "harness resume=" in launcher.communicate()[1].splitlines()[-1]
    assert eventually(lambda: not queue(), 30)


def test_jobs_that_can_never_run_do_not_hang_the_sweep(quick):
    assert quick(*SLURM, *TINY, "hydra.launcher.partition=none").refused("nvalid partition")
    assert not list(Path(".harness/journal").iterdir())
    done = quick(*SLURM, *TINY, "hydra.launcher.partition=brief")
    assert (done.status, "PartitionTimeLimit" in done.run["tags"]["error"]) == (1, True)


def test_a_setting_overrules_sbatchs_variable_and_the_wait_is_explained(quick, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "none")
    monkeypatch.setenv("SBATCH_JOB_NAME", "other")
    done = quick(*SLURM, *TINY, "hydra.launcher.partition=brief")
    assert "waiting for Slurm: PartitionTimeLimit" in done.err
