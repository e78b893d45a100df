"""The harness outside its checkout: from a wheel, from git, and under `mlflow run`."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.system.provenance import VERSION
from harness.tracking.connection import tracking_uri
from tests.kit import QUICK, ROOT, TINY, mlflow_client

pytestmark = [pytest.mark.integration, pytest.mark.slow]

PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
ALONE = "--no-deps", "--no-build-isolation", "--no-index"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(cli, source):
    for name in ("harness", "conf", "hydra_plugins"):
        shutil.copytree(ROOT / name, f"copy/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "copy")
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *ALONE, "./copy"], check=True)
        [package] = Path().glob("*.whl")
    else:
        git = "git", "-C", "copy", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
            subprocess.run([*git, *step], check=True)
        package = f"git+{Path('copy').absolute().as_uri()}"
    subprocess.run([*PIP, "install", *ALONE, "--target=site", package], check=True)

    def files(root):
        return {p.relative_to(root) for p in root.rglob("*.*") if "__pycache__" not in p.parts}

    shipped = files(ROOT / "harness") | {"conf" / each for each in files(ROOT / "conf")}
    assert files(Path("site/harness")) == shipped
    assert files(Path("site/hydra_plugins")) == files(ROOT / "hydra_plugins")
    variables = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    printed = subprocess.check_output(["site/bin/harness", *QUICK, *TINY, "--json"], env=variables)
    tags = json.loads(printed)["tags"]
    assert (tags["tier"], tags["harness.version"]) == ("T1", VERSION)
    if source == "git":
        head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert tags.get("harness.commit") == (head if source == "git" else None)


@pytest.mark.skipif(not (ROOT / ".venv").exists(), reason="MLproject would have to set up .venv")
def test_mlflow_run_leaves_no_empty_run_and_reports_failure(cli, task_file, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri(Path(".harness").absolute()))
    monkeypatch.setenv("HARNESS_HOME", str(Path(".harness").absolute()))
    client = mlflow_client()
    experiment = client.create_experiment("project", Path("artifacts").absolute().as_uri())

    def project(entry_point, *words, **parameters):
        options = {"experiment_id": experiment, "env_manager": "local"}
        parameters["overrides"] = " ".join(words)
        # A run that fails raises, so the run is looked up afterwards.
        with contextlib.suppress(mlflow.exceptions.ExecutionException):
            mlflow.projects.run(str(ROOT), entry_point, parameters=parameters, **options)
        query = f"tags.`mlflow.project.entryPoint` = '{entry_point}'"
        [run] = client.search_runs([experiment], query)
        return run

    swept = project("sweep", *QUICK, *TINY, "seed=1,2", "'label=two words'")
    points = cli("show", swept.info.run_id, "--json").lines
    assert [run["params"]["label"] for run in points] == ["two words"] * 2
    replayed = project("replay", id=points[0]["run_id"])
    assert replayed.data.tags["replay_of"] == points[0]["run_id"]
    failed = project("measure", *QUICK, *task_file("def reference(x): raise KeyError('oops')\n"))
    assert "oops" in failed.data.tags["error"]
    refused = project("main", "task=gemn")
    assert "Did you mean gemm" in refused.data.tags["error"]
    statuses = [run.info.status for run in (swept, replayed, failed, refused)]
    assert statuses == ["FINISHED", "FINISHED", "FAILED", "FAILED"]
    assert len(client.search_runs([experiment])) == 6
