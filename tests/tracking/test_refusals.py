"""One bad run costs only itself, and what was done to a store by hand stands."""

import os
import sqlite3
from pathlib import Path

import pytest
from mlflow import MlflowClient, MlflowException

from harness.tracking.connection import artifact_root
from harness.tracking.records import Records
from tests.kit import TINY, mlflow_client

CARD = "hardware=b200"


def names_in_the_store():
    with sqlite3.connect(".harness/mlflow.db") as database:
        return sorted(
            name for [name] in database.execute("SELECT name FROM runs WHERE status != 'RUNNING'")
        )


def test_a_run_whose_artifacts_cannot_be_written_holds_up_no_other(cli):
    Path("a-file").touch()
    mlflow_client().create_experiment("stuck", Path("a-file/artifacts").absolute().as_uri())
    assert "harness sync" in cli(CARD, "task=gemm", "experiment=stuck").err
    assert "warning" not in cli(CARD, "task=topk").err
    assert [name.split()[0] for name in names_in_the_store()] == ["topk"]
    assert cli("sync").status == 1


def test_a_name_that_is_not_utf8_is_uploaded(cli, task_file):
    task_file(name=os.fsdecode(b"tasks/gr\xf6\xdfe.py"))
    assert cli("task=file", "task.path=tasks", CARD).status == 0
    assert any(name.startswith("gr\\udcf6") for name in names_in_the_store())


def test_a_busy_store_is_asked_again(cli, monkeypatch):
    plain, errors = MlflowClient.log_batch, [MlflowException("too many 429 error responses")]

    def log_batch(*arguments):
        if errors:
            raise errors.pop()
        return plain(*arguments)

    monkeypatch.setattr(MlflowClient, "log_batch", log_batch)
    assert "warning" not in cli(CARD).err
    assert (len(names_in_the_store()), errors) == (1, [])


def test_what_was_deleted_stays_deleted_unless_it_is_asked_for(cli):
    erased = cli(CARD, "--json").run["run_id"]
    cli(CARD, "experiment=old")
    client = mlflow_client()
    client.delete_run(erased)
    client._tracking_client.store._hard_delete_run(erased)  # as `mlflow gc` does
    client.delete_experiment(client.get_experiment_by_name("old").experiment_id)
    with Records(print).store() as store:
        assert len(store.uploaded()) == 1
    done = cli("sync", "--json")
    assert (done.status, done.lines, "erased 1 run" in done.err) == (0, [], True)
    assert len(cli("sync", "--erased", "--json").lines) == 1


@pytest.mark.slow
def test_no_search_names_more_than_a_hundred_experiments(cli, monkeypatch):
    first, client = cli(CARD, "--json").run["run_id"], mlflow_client()
    for number in range(101):
        client.create_experiment(str(number))
    plain, counts = MlflowClient.search_runs, []
    monkeypatch.setattr(
        MlflowClient, "search_runs", lambda c, ids, *a: counts.append(len(ids)) or plain(c, ids, *a)
    )
    second = cli(CARD, "experiment=100", "--json").run["run_id"]
    with Records(print).store() as store:
        assert [run.run_id for run in store.runs()] == [second, first]
    assert max(counts) == 100


@pytest.mark.parametrize(
    ("uri", "is_local"),
    [
        *(
            (uri, False)
            for uri in ("azureml://a/b", "arn:aws:sagemaker:a", "databricks", "https://a")
        ),
        *((uri, True) for uri in ("postgresql+psycopg2://a/b", "file:///a", "runs")),
    ],
)
def test_only_a_store_without_a_server_keeps_artifacts_in_the_home(monkeypatch, uri, is_local):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert artifact_root(Path("home")) == (Path("home/artifacts") if is_local else None)


@pytest.mark.slow
def test_a_report_says_what_only_the_journal_has(cli):
    cli(CARD)
    with sqlite3.connect(".harness/mlflow.db") as database:
        database.execute("ALTER TABLE params RENAME TO away")
    cli(CARD)
    with sqlite3.connect(".harness/mlflow.db") as database:
        database.execute("ALTER TABLE away RENAME TO params")
    for marker in Path(".harness/unfinished").glob("*"):
        marker.unlink()
    assert "1 run of this home is only in the journal" in cli("report", "--out", "r.csv").err


@pytest.mark.slow
def test_no_edit_of_a_tag_breaks_a_command(cli, quick):
    Path("k.py").write_text("def run(x): return x.softmax(-1)")
    run, client = quick(*TINY, "candidate=k.py", "gate=incumbent").run, mlflow_client()
    commands = (
        ["show", run["run_id"]],
        ["report"],
        ["runs"],
        ["grade"],
        ["compare", *[run["run_id"]] * 2],
    )
    for key in {*run["tags"], "kind", "likely_tier", "untried"} - {"journal_id"}:
        client.set_tag(run["run_id"], key, "good")
        assert [cli(*each).status for each in commands] == [0] * 5, key
        client.delete_tag(run["run_id"], key)
        assert [cli(*each).status for each in commands] == [0] * 5, key
        if key in run["tags"]:
            client.set_tag(run["run_id"], key, run["tags"][key])
    client.set_tag(run["run_id"], "tier", "good")
    assert "tag tier of run" in cli("show", run["run_id"]).err
