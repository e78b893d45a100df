import json
import shutil
import socket
from pathlib import Path

import pytest

from harness.tracking.server import serving
from tests.kit import TINY, mlflow_client, start


@pytest.mark.integration
@pytest.mark.slow
def test_a_real_server_gets_what_it_missed_while_it_was_down(cli, quick, move_to, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        done = quick("-m", *TINY, "seed=1,2")
        assert (done.status, done.err.count("harness sync")) == (0, 1)
        assert "secret" not in done.err
        assert cli("compare", "--by", "seed").status == 0
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    server_home = move_to("server") / ".harness"
    move_to(".")
    with serving(server_home, port) as (address, _):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        assert (len(cli("sync", "--json").lines), cli("sync", "--json").lines) == (3, [])
        monkeypatch.setenv("HARNESS_HOME", "a colleague's")
        shown = cli("show", done.lines[0]["run_id"], "--json").run
        assert shown["metrics"] == done.lines[0]["metrics"]
        assert cli("replay", shown["run_id"], "--json").run["tags"]["replay_of"] == shown["run_id"]


@pytest.mark.slow
def test_launchers_that_create_one_store_at_once_lose_nothing(bare):
    launchers = [start("hardware=b200", f"seed={seed}", "--json") for seed in range(2)]
    printed = {json.loads(launcher.communicate()[0])["run_id"] for launcher in launchers}
    assert {run["run_id"] for run in bare("runs", "--json").lines} == printed
    assert len(printed) == 2


@pytest.mark.parametrize("name", ["what? 100%41", "größe #1"])
def test_a_moved_home_keeps_its_artifacts(quick, monkeypatch, name):
    run_id = quick(*TINY).run["run_id"]
    Path(name).mkdir()
    shutil.move(".harness", name)
    monkeypatch.chdir(name)
    assert "spec.json" in {each.path for each in mlflow_client().list_artifacts(run_id)}
    assert quick(*TINY).status == 0
    assert list(Path("..").iterdir()) == [Path("..", name)]


def test_a_run_replays_from_the_database_alone(cli, quick):
    run_id = quick(*TINY).run["run_id"]
    for folder in ("journal", "artifacts"):
        shutil.rmtree(Path(".harness", folder))
    done = cli("replay", run_id, "--json")
    assert (done.status, done.run["tags"]["replay_of"]) == (0, run_id)
    assert "samples" in done.err


def test_a_deleted_experiment_costs_no_run_and_a_deleted_run_stays_deleted(cli, quick):
    client = mlflow_client()
    client.delete_run(quick(*TINY).run["run_id"])
    client.delete_experiment(client.create_experiment("gone"))
    assert "mlflow experiments restore" in quick(*TINY, "experiment=gone").err
    client.restore_experiment(client.get_experiment_by_name("gone").experiment_id)
    assert len(cli("sync", "--json").lines) == len(cli("runs", "--json").lines) == 1


def test_a_home_that_cannot_be_written_is_found_before_measuring(quick, monkeypatch):
    monkeypatch.setenv("HARNESS_HOME", "/dev/null/home")
    assert quick(*TINY).refused("HARNESS_HOME")
