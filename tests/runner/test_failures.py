"""One incumbent's failure costs the others nothing, and nothing is left running."""

import contextlib
import json
import resource
import signal
from pathlib import Path

import pytest

from tests.kit import BRIEF, artifacts_of, eventually, is_running, mlflow_client, start

HANGS_WITH_A_CHILD = """
import subprocess
def library(x):
    child = subprocess.Popen(["sleep", "600"])
    open("draft", "w").write(f"{os.getpid()} {child.pid} {os.getppid()} {os.getsid(0)}")
    os.rename("draft", "pids")
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("return x * 3", "wrong", "expected"),
        ("return x.mul_(3)", "wrong", "expected"),
        ("raise ValueError('no kernel')", "failed", "ValueError: no kernel"),
        ("raise SystemExit(0)", "failed", "SystemExit"),
        ("os._exit(0)", "failed", "exited with status 0"),
        ("os.kill(os.getpid(), 11)", "failed", "signal 11"),
        ("return torch.empty(2**50)", "failed", "allocate"),
    ],
)
def test_a_bad_incumbent_is_recorded_and_the_others_go_on(quick, task_file, body, status, reason):
    done = quick(*task_file(f"def library(x): {body}\n"), "incumbent=[library,eager]")
    tags = done.run["tags"]
    assert (done.status, tags["best"], tags["library.status"]) == (0, "eager", status)
    assert reason in tags["library.reason"]
    assert "incumbent_failed" in tags["caveats"]
    assert "library.time_us" not in done.run["metrics"]


@pytest.mark.slow
def test_if_every_incumbent_hangs_the_run_fails_and_leaves_no_process(quick, task_file):
    done = quick(*task_file(HANGS_WITH_A_CHILD), "incumbent=library", "timeout_s=2")
    tags = done.run["tags"]
    assert (done.status, tags["status"], tags["library.status"]) == (1, "failed", "timeout")
    assert "timeout_s=2" in tags["error"]
    assert "tier" not in tags
    assert mlflow_client().get_run(done.run["run_id"]).info.status == "FAILED"
    assert eventually(lambda: not any(map(is_running, Path("pids").read_text().split()[:2])), 10)


@pytest.mark.parametrize("body", ["raise KeyError('oops')", "os.abort()"])
def test_a_reference_that_crashes_is_a_failed_run(quick, task_file, body):
    done = quick(*task_file(f"def reference(x): {body}\n"))
    assert (done.status, done.run["tags"]["status"]) == (1, "failed")
    assert "reference" in done.run["tags"]["error"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_ending_the_launcher_ends_its_workers(cli, task_file, how):
    words = *BRIEF, *task_file(HANGS_WITH_A_CHILD), "incumbent=eager,library"
    launcher = start("-m", *words)
    try:
        assert eventually(Path("pids").exists)
    finally:
        launcher.send_signal(how)
        launcher.communicate()
    assert eventually(lambda: not any(map(is_running, Path("pids").read_text().split())), 10)
    runs = {run["tags"].get("kind"): run["tags"] for run in cli("runs", "--json").lines}
    assert runs[None]["status"] == "ok"
    if how == signal.SIGTERM:
        assert runs["sweep"]["error"] == "stopped after 1 of 2 points"


@pytest.mark.slow
def test_each_repeat_has_a_process_of_its_own(quick, task_file):
    more = "def library(x):\n    open(f'pid{os.getpid()}', 'w')\n    return x + x\n"
    run = quick(*task_file(more), "incumbent=library", "repeats=3").run
    assert len(json.loads((artifacts_of(run) / "measurement.json").read_text())["trials"]) == 3
    assert len(list(Path().glob("pid*"))) == 3


@pytest.mark.slow
def test_a_process_with_over_a_thousand_open_files_can_measure(quick, task_file):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4096:
        pytest.skip("this process may not open so many")
    with contextlib.ExitStack() as stack:
        for _ in range(1024):
            stack.enter_context(Path("/dev/null").open())
        # The variable gives it a warm parent of its own, whose descriptors are high too.
        assert quick(*task_file(), "env.vars.MANY_FILES=1").run["tags"]["status"] == "ok"
