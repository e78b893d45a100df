"""Habits from MLflow, against a real store."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import TINY, mlflow_client

NESTING = """
import json, sys, harness, mlflow
mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment("outer")
with mlflow.start_run() as active:
    one = harness.measure(hardware="b200")
    swept = harness.sweep(hardware="b200", seed=[1, 2])
    apart = harness.measure(hardware="b200", experiment="apart")
print(json.dumps([active.info.run_id, one.run_id, swept["sweep"][0], apart.run_id]))
"""


def stored(run):
    return mlflow_client().get_run(run["run_id"])


def experiment_of(run):
    return mlflow_client().get_experiment(stored(run).info.experiment_id).name


def test_mlflows_variables_name_the_experiment_unless_it_is_typed(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "nightly")
    assert experiment_of(cli("hardware=b200", "--json").run) == "nightly"
    assert experiment_of(cli("-m", "hardware=b200", "seed=1,2", "--json").lines[1]) == "nightly"
    assert experiment_of(cli("hardware=b200", "experiment=headroom", "--json").run) == "headroom"
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", mlflow_client().create_experiment("by id"))
    assert experiment_of(cli("hardware=b200", "--json").run) == "by id"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "999")
    assert "MLFLOW_EXPERIMENT_ID=999 was not found" in cli("hardware=b200").err


def test_tags_and_notes_reach_a_sweep_and_its_points_and_no_replay(cli):
    words = "tags.commit=12e34567", "notes=new driver *", "--json"
    point = cli("-m", "hardware=b200", "seed=1,2", *words).lines[0]
    parent = {"run_id": point["tags"]["sweep"]}
    for tags in (stored(each).data.tags for each in (point, parent)):
        assert (tags["commit"], tags["notes"]) == ("12e34567", "new driver *")
        assert r"new driver \*" in tags["mlflow.note.content"]
    assert not {"commit", "notes"} & set(cli("replay", point["run_id"], "--json").run["tags"])
    assert cli("hardware=b200", "tags.tier=T1").refused("sets the tag tier itself")
    assert cli("hardware=b200", "tags.eager.status=ok").refused("not a name")


def test_a_runs_description_has_its_verdict_caveats_and_a_replay_command_that_works(quick, cli):
    point = quick("-m", *TINY, "seed=1,2").lines[1]
    said = stored(point).data.tags["mlflow.note.content"]
    assert said.startswith(f"**{point['tags']['tier']}, headroom")
    assert "Caveat cpu" in said
    assert cli(*said.split("`")[1].split()[1:], "--json").run["params"]["seed"] == "2"


def test_the_source_tags_name_the_folders_commit(cli):
    git = ["git", "-c", "user.name=x", "-c", "user.email=x@example.org"]
    subprocess.run([*git, "init", "-qb", "night"], check=True)
    subprocess.run([*git, "commit", "-qm", "x", "--allow-empty"], check=True)
    tags = stored(cli("hardware=b200", "--json").run).data.tags
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (tags["mlflow.source.git.commit"], tags["mlflow.source.git.branch"]) == (commit, "night")
    assert tags["mlflow.source.type"] == "LOCAL"


@pytest.mark.slow
def test_runs_from_python_nest_under_the_active_run(cli):
    uri = f"sqlite:///{Path('.harness/mlflow.db').absolute()}"
    active, *ids = json.loads(subprocess.check_output([sys.executable, "-c", NESTING, uri]))
    runs = [{"run_id": each} for each in ids]
    assert [stored(run).data.tags.get("mlflow.parentRunId") for run in runs] == [active] * 2 + [
        None
    ]
    assert list(map(experiment_of, runs)) == ["outer", "outer", "apart"]
