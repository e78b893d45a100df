"""Disks that are full, files that are damaged, and formats from the future."""

import importlib.util
import json
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.tracking.reading import SqliteReader
from harness.tracking.store import Store
from tests.kit import BRIEF, TINY, artifacts_of, mlflow_client, start


@pytest.fixture
def small_disk(cli, tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk]).returncode:
        pytest.skip("cannot mount a small disk")
    shutil.copytree(".harness", disk / "home")
    monkeypatch.setenv("HARNESS_HOME", str(disk / "home"))
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_full_disk_harms_no_earlier_run_and_the_figures_are_still_shown(cli, quick, small_disk):
    first = quick(*TINY).run
    free = shutil.disk_usage(small_disk).free
    (small_disk / "ballast").write_bytes(bytes(free - 8192))
    done = quick(*TINY)
    assert (done.status, done.run["run_id"], done.run["metrics"]["time_us"] > 0) == (1, None, True)
    assert ("No space left" in done.err, "Traceback" in done.err) == (True, False)
    assert "No space left" in quick("-m", *TINY, "seed=1,2").err
    (small_disk / "ballast").unlink()
    assert quick(*TINY).status == cli("replay", first["run_id"]).status == 0


@pytest.mark.slow
def test_a_read_only_home_can_be_read_and_refuses_new_runs(cli, quick, small_disk):
    run = json.loads(start(*BRIEF, *TINY, "--json").communicate()[0])  # it leaves no file open
    subprocess.run(["mount", "-o", "remount,bind,ro", small_disk], check=True)
    assert cli("show", run["run_id"], "--json").run == run
    assert quick(*TINY).refused("Read-only file system", "HARNESS_HOME")


@pytest.mark.parametrize("damage", ["", '{"format_version": 1, "tags": [7]}', "\0\0\0"])
@pytest.mark.slow
def test_a_damaged_journal_file_costs_only_its_own_run(cli, quick, damage):
    bad, good = quick("-m", *TINY, "seed=1,2").lines
    (artifacts_of(bad).parent / "run.json").write_text(damage)
    Path(".harness/mlflow.db").unlink()
    done = cli("sync", "--json")
    assert ("is damaged" in done.err, len(done.lines)) == (True, 2)
    again = cli(f"resume={done.lines[0]['run_id']}", "--json").lines
    assert [run["params"]["seed"] for run in again] == ["1", "2"]
    assert again[1]["tags"]["journal_id"] == good["tags"]["journal_id"]


def test_a_deleted_experiment_holds_up_no_other_in_a_sync(cli, quick):
    client = mlflow_client()
    client.delete_experiment(client.create_experiment("gone"))
    done = quick("-m", *TINY, "seed=1,2", "experiment=gone")
    assert (done.status, done.err.count("was deleted")) == (0, 1)
    client.delete_run(kept := quick(*TINY).run["run_id"])
    client.restore_run(kept)
    client.update_run(kept, "RUNNING")
    done = cli("sync", "--json")
    assert (done.status, done.run["run_id"], "3 runs kept" in done.err) == (1, kept, True)


@pytest.mark.parametrize("name", ["spec.json", "measurement.json"])
def test_a_newer_format_is_refused(cli, quick, name):
    run = quick(*TINY).run
    path = artifacts_of(run) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert cli("replay", run["run_id"]).refused("newer harness", "Upgrade")


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(quick, monkeypatch, tmp_path):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    words = "task=expr", "task.expr=x.sin()", "task.inputs={x:[64]}", "incumbent=compile"
    assert quick(*words).status == 0
    # Inductor itself gets over a damaged index, but not over a damaged library.
    for pattern in ("*.main.so", "*"):
        for path in filter(Path.is_file, Path("cache").rglob(pattern)):
            path.write_bytes(os.urandom(100))
        done = quick(*words)
        assert (done.status, done.run["tags"]["compile.status"]) == (0, "ok"), done.run["tags"]
        assert pattern == "*" or "will be rebuilt" in done.err


@pytest.mark.slow
def test_damaged_bytecode_is_compiled_again(quick, monkeypatch, tmp_path):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    words = "hardware=b200", f"env.vars.PYTHONPYCACHEPREFIX={tmp_path / 'cache/bytecode'}"
    source = Path(importlib.util.find_spec("torch").origin)
    name = f"__init__.{sys.implementation.cache_tag}.pyc"
    cached = Path(f"{tmp_path}/cache/bytecode{source.parent}", name)
    py_compile.compile(source, cached)
    cached.write_bytes(cached.read_bytes()[:500])
    assert quick(*words).status == 0


def test_the_quick_reader_agrees_with_mlflow(quick):
    runs = quick("-m", *TINY, "seed=1,2,3").lines
    quick(*TINY, "experiment=other")
    mlflow_client().delete_run(runs[2]["run_id"])
    home, tags = Path(".harness").absolute(), runs[0]["tags"]
    ours, theirs = SqliteReader(home / "mlflow.db"), Store(home)
    for ask in (
        lambda reader: reader.runs(),
        lambda reader: reader.runs("other", 1),
        lambda reader: reader.runs(sweep=tags["sweep"]),
        lambda reader: reader.find(tags["journal_id"][:9]),
        lambda reader: reader.experiments(),
        lambda reader: reader.uploaded(),
    ):
        assert ask(ours) == ask(theirs) != []
