import hashlib
import json
import zipfile
from pathlib import Path

import pytest

from harness.system.files import files_in
from tests.kit import TINY, artifacts_of, mlflow_client


@pytest.fixture
def exported(cli, quick, move_to, monkeypatch):
    """A sweep's runs and their files, with the export of them beside an empty home."""
    runs = quick("-m", *TINY, "seed=1,2").lines
    files = [files_in(artifacts_of(run)) for run in runs]
    assert cli("export", "runs.zip").status == 0
    monkeypatch.setenv("HARNESS_HOME", str(move_to("laptop") / ".harness"))
    Path("../runs.zip").rename("runs.zip")
    return runs, files


def rewrite(change, rehash):
    with zipfile.ZipFile("runs.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    change(members, manifest)
    if rehash:
        manifest["files"] = {
            name: hashlib.sha256(data).hexdigest() for name, data in members.items()
        }
    with zipfile.ZipFile("runs.zip", "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


def test_runs_arrive_whole_and_once_and_answer_to_their_old_ids(cli, exported):
    runs, files = exported
    assert "Imported 3 runs" in cli("import", "runs.zip").out
    assert "Imported 0 runs" in cli("import", "runs.zip").out
    assert len(cli("runs", "--json").lines) == 3
    arrived = cli("show", runs[0]["tags"]["sweep"], "--json").lines
    for old, new, kept in zip(runs, arrived, files, strict=True):
        assert (new["params"], new["metrics"]) == (old["params"], old["metrics"])
        assert files_in(Path(mlflow_client().download_artifacts(new["run_id"], ""))) == kept
    assert cli("compare", runs[0]["run_id"], runs[1]["run_id"]).status == 0
    assert (
        cli("replay", runs[0]["run_id"], "--json").run["tags"]["replay_of"] == arrived[0]["run_id"]
    )


def test_a_bad_archive_is_refused_whole(cli, exported):
    sound = Path("runs.zip").read_bytes()
    run = exported[0][1]["tags"]["journal_id"]
    faults = [
        (
            lambda m, _: m.update({f"{run}/artifacts/../../../../out": b""}),
            True,
            "outside the store",
        ),
        (lambda m, _: m.update({"/out": b""}), True, "outside the store"),
        (lambda m, _: m.update({f"{run}/artifacts/spec.json": b"{}"}), False, "damaged"),
        (lambda m, _: m.pop(f"{run}/artifacts/spec.json"), False, "damaged"),
        (lambda m, _: m.update({f"{run}/run.json": b'{"format_version": 1}'}), True, "damaged"),
        (lambda _, manifest: manifest.update(format_version=99), False, "newer harness"),
    ]
    for change, rehash, cause in faults:
        Path("runs.zip").write_bytes(sound)
        rewrite(change, rehash)
        assert cli("import", "runs.zip").refused("nothing was imported", cause)
    Path("runs.zip").write_bytes(sound[:-40])
    assert cli("import", "runs.zip").refused("damaged")
    assert not cli("runs", "--json").lines
    assert not Path(".harness/journal").exists()


def test_export_overwrites_nothing_but_an_export(cli, quick):
    assert cli("export", "runs.zip").refused("no runs")
    quick(*TINY)
    Path("notes.txt").write_text("mine")
    assert cli("export", "notes.txt").refused("not an export")
    assert Path("notes.txt").read_text() == "mine"
    assert cli("export", "runs.zip").status == cli("export", "runs.zip").status == 0
