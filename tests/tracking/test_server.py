"""Against MLflow's server with PostgreSQL and served artifacts."""

import signal
import socket
import zipfile
from pathlib import Path

import pytest

from harness.system.files import files_in
from harness.tracking.records import Records
from scripts import services
from tests.kit import QUICK, TINY, eventually, mlflow_client, start

pytestmark = [pytest.mark.integration, pytest.mark.slow]

PASSWORD, TOKEN = "p4ss-w0rd", "t0ken-of-mine"


@pytest.fixture(scope="module")
def running():
    pytest.importorskip("psycopg2")
    if not services.postgres_programs():
        pytest.skip("needs PostgreSQL")
    with services.server() as found:
        yield found


@pytest.fixture
def server(running, monkeypatch, request):
    address, process, _ = running
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address.replace("://", f"://me:{PASSWORD}@"))
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", TOKEN)
    return process


def stored(experiment):
    client = mlflow_client()
    found = client.get_experiment_by_name(experiment)
    return (
        sorted(run.info.status for run in client.search_runs([found.experiment_id]))
        if found
        else []
    )


def test_every_command_works_for_a_colleague_who_has_only_the_server(bare, server, monkeypatch):
    Path("k.py").write_text("def run(x): return x.softmax(-1)")
    words = *QUICK, *TINY, "candidate=k.py", "gate.reference_us=1e9", "experiment=team", "--json"
    sweeps = [bare("-m", *words, "task.shape.rows=4,8").lines[0]["tags"]["sweep"] for _ in range(2)]
    monkeypatch.setenv("HARNESS_HOME", "colleague")
    commands = [
        ["runs"],
        ["show", sweeps[0][:10]],
        ["compare", *sweeps],
        ["report", sweeps[0]],
        ["table", sweeps[0]],
        ["grade"],
        ["replay", sweeps[0], "--trust"],
        ["export", "team.zip", "--experiment", "team"],
        ["import", "team.zip"],
        ["ui"],
        ["sync"],
        ["doctor"],
    ]
    outcomes = [bare(*command) for command in commands]
    assert [(each.status, "warning" in each.err) for each in outcomes] == [(0, False)] * len(
        commands
    )
    assert not any(PASSWORD in each.out + each.err for each in outcomes)
    assert stored("team") == ["FINISHED"] * 9
    names = {each.path for each in mlflow_client().list_artifacts(sweeps[0])}
    assert {"report.html", "time.svg"} <= names
    assert not list(Path().rglob("*.db"))


def test_credentials_reach_nothing_that_is_kept_or_printed(bare, server, task_file, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf-very-secret")
    monkeypatch.setenv("TRITON_REMOTE_CACHE", "redis://me:also-secret@cache")
    tells = "print(os.environ)\ndef library(x): raise ValueError(os.environ['HF_TOKEN'])\n"
    words = *task_file(tells), *QUICK, "incumbent=[eager,library]", "experiment=secrets"
    done = bare("-m", *words, "env.vars.URL=fine,https://me:typed-secret@host")
    assert (done.status, "ValueError: ***" in bare("runs", "--json").out) == (1, True)
    assert bare(*words, "env.vars.MY_API_KEY=typed-secret").refused("credential")
    assert bare("export", "all.zip").status == 0
    with zipfile.ZipFile("all.zip") as archive:
        kept = [archive.read(name) for name in archive.namelist()]
    everything = b"".join(
        [*kept, *files_in(Path(".harness")).values(), (done.out + done.err).encode()]
    )
    assert not [each for each in (PASSWORD, TOKEN, "-secret") if each.encode() in everything]


@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg2"])
def test_a_store_that_never_answers_costs_one_warning(bare, monkeypatch, scheme):
    pytest.importorskip("psycopg2")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"{scheme}://me:{PASSWORD}@127.0.0.1:{silent.getsockname()[1]}/db?password={TOKEN}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        done = bare(*QUICK, *TINY, "--json")
    assert (done.status, done.err.count("harness sync"), done.run["tags"]["status"]) == (0, 1, "ok")
    assert (PASSWORD in done.err, TOKEN in done.err) == (False, False)


def test_a_sweep_outlasts_the_servers_restart(bare, server, steered, seen):
    for n in (2, 4):
        Path(f"hold-{n}").touch()
    launcher = start("-m", *steered, *QUICK, "task.shape.n=1,2,3,4", "experiment=outage")
    try:
        assert eventually(lambda: len(seen()) == 2)
        server.stop(signal.SIGKILL)
        Path("hold-2").unlink()
        assert eventually(lambda: len(seen()) == 4)
    finally:
        server.start()
        for held in Path().glob("hold-*"):
            held.unlink()
    assert launcher.communicate()[1].count("warning") == 1
    assert (launcher.returncode, stored("outage")) == (0, ["FINISHED"] * 5)


@pytest.mark.parametrize("step", ["log_batch", "log_artifacts", "set_terminated"])
def test_an_upload_that_is_cut_short_is_completed_once(bare, server, monkeypatch, step):
    from mlflow import MlflowClient

    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, step, interrupted)
        assert bare("hardware=b200", f"experiment={step}").status == 130
    assert stored(step) == ["RUNNING"]
    # As if an earlier request, which was given up on, had got through after all.
    [journal_id], client = Records(print).journal.ids(), mlflow_client()
    client.create_run(
        client.get_experiment_by_name(step).experiment_id, tags={"journal_id": journal_id}
    )
    [run] = bare("sync", "--json").lines
    assert (stored(step), bare("sync", "--json").lines) == (["FINISHED"], [])
    assert "spec.json" in {each.path for each in client.list_artifacts(run["run_id"])}


def test_the_database_itself_can_be_the_store(bare, running, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", running[2])
    run = bare("hardware=b200", "experiment=direct", "--json").run
    assert bare("show", run["run_id"], "--json").run["metrics"] == run["metrics"]
