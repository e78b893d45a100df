"""Sweeps that are stopped, killed or partly failed."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import harness
from tests.kit import BRIEF, TINY, eventually, is_running, mlflow_client, start

pytestmark = pytest.mark.slow


def statuses():
    client = mlflow_client()
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    return sorted((run.data.tags.get("point", "parent"), run.info.status) for run in runs)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_keeps_its_points_and_goes_on_from_there(cli, steered, seen, how):
    Path("hold-3").touch()
    launcher = start("-m", *steered, *BRIEF, "task.shape.n=1,2,3,4")
    assert eventually(lambda: len(seen()) == 3)
    launcher.send_signal(how)
    said = launcher.communicate()[1]
    assert eventually(lambda: not is_running(int(seen()[2][1])), 10)
    if how != signal.SIGKILL:
        assert (launcher.returncode, "2 of 4 points are finished" in said) == (130, True)
    assert len(cli("runs", "--json").lines) == 3
    assert statuses() == [("0", "FINISHED"), ("1", "FINISHED"), ("parent", "FAILED")]

    Path("hold-3").unlink()
    done = cli(re.findall(r"harness (resume=\w+)", said)[-1], "--json")
    assert (done.status, [run["params"]["shape.n"] for run in done.lines]) == (0, list("1234"))
    assert [n for n, *_ in seen()] == list("12334")
    assert statuses() == [(point, "FINISHED") for point in [*"0123", "parent"]]
    assert "error" not in mlflow_client().get_run(done.lines[0]["tags"]["sweep"]).data.tags
    assert (cli("sync", "--json").lines, list(Path(".harness/unfinished").iterdir())) == ([], [])


def test_only_failed_points_are_measured_again_and_each_is_shown_once(cli, quick, steered, seen):
    Path("break-2").touch()
    words = "-m", *steered, "task.shape.n=1,2"
    first = quick(*words)
    Path("break-2").unlink()
    sweep = first.lines[0]["tags"]["sweep"]
    again = quick(*words, f"resume={sweep}", "timeout_s=99")
    assert (first.status, again.status, [n for n, *_ in seen()]) == (1, 0, list("122"))
    assert again.lines[0]["run_id"] == first.lines[0]["run_id"]
    assert cli("show", sweep, "--json").lines == again.lines
    assert [run["tags"]["status"] for run in cli("report", "--json").lines] == ["ok", "ok"]
    assert (cli(f"resume={sweep}").status, len(seen())) == (0, 3)


def test_what_cannot_be_resumed_is_refused(cli, quick, steered, seen, move_to, tmp_path):
    run = quick("-m", *TINY, "seed=1,2").lines[0]
    sweep = run["tags"]["sweep"]
    assert cli(f"resume={run['run_id']}").refused("not a sweep", sweep)
    assert cli(f"resume={sweep}", "seed=3").refused("keeps its settings")
    assert cli("resume=").refused("not a run id")
    cli("export", tmp_path / "runs.zip")
    move_to("other")
    cli("import", tmp_path / "runs.zip")
    assert cli(f"resume={sweep}").refused("--trust")

    Path("hold-1").touch()
    launcher = start("-m", *steered, *BRIEF, "task.shape.n=1")
    try:
        command = launcher.stderr.readline().split()[-1]
        assert cli(command).refused("still running")
    finally:
        launcher.kill()
        launcher.communicate()


def test_an_export_from_the_middle_of_a_sweep_does_not_reopen_it(cli, steered, seen, monkeypatch):
    Path("hold-2").touch()
    with ThreadPoolExecutor() as pool:
        swept = pool.submit(harness.sweep, *steered, *BRIEF, "task.shape.n=1,2")
        try:
            assert eventually(lambda: len(seen()) == 2)
            early = cli("export", "early.zip", "--json").lines
        finally:
            Path("hold-2").unlink()
    assert (len(early), len(swept.result())) == (2, 2)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('.harness/mlflow.db').absolute()}")
    monkeypatch.setenv("HARNESS_HOME", "colleague")
    assert cli("import", "early.zip").status == 0
    assert statuses() == [(point, "FINISHED") for point in ("0", "1", "parent")]
