"""What each release offered still works. A release's folder is never edited."""

import contextlib
import importlib
import json
import shutil
import sqlite3
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import harness
from tests.released import surface

pytestmark = pytest.mark.integration

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
# Those that have rankings, leaderboards and `apply`.
LATER = [release for release in RELEASES if (release / "package.zip").exists()]
since_rankings = pytest.mark.parametrize("release", LATER, ids=lambda path: path.name)
AS_IT_IS_HERE = "env.torch=null", "env.triton=null", "--json"
# What a choice cannot be composed without.
NEEDS = {
    "task=file": ["task.path=a.py"],
    "task=expr": ["task.expr=x", "task.inputs={x:[1]}"],
    "task=hf": ["task.model=a"],
    "task=timm": ["task.model=a"],
    "gate": ["candidate=a.py"],
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def offered(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture(params=["home", "export"])
def kind(request, bare, move_to, release):
    """Makes the release's home, or a home that has imported its export, the current one."""
    if request.param == "home":
        shutil.unpack_archive(next(release.glob("home.*")), ".harness")
    else:
        move_to(".")
        assert bare("import", release / "export.zip").status == 0
    return request.param


@pytest.fixture
def load(monkeypatch):
    """Imports a module from the current folder, and forgets it after the test."""
    monkeypatch.syspath_prepend(Path.cwd())
    names = set()
    yield lambda name: names.add(name) or importlib.import_module(name)
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]


def lost(then, now):
    """What is missing from each list in a nest of dicts."""
    if isinstance(then, dict):
        return {key: gone for key in then if (gone := lost(then[key], now.get(key, {})))}
    return [each for each in then if each not in now]


def test_every_command_keeps_its_flags(offered):
    assert len(offered["flags"]) > 16
    assert lost(offered["flags"], surface.flags()) == {}


def test_every_config_key_keeps_its_default(offered):
    then, now = dict(offered["settings"]), surface.settings()
    # The default is every standard tool, and there may be more of them.
    assert lost(then.pop("incumbent.names"), now["incumbent.names"]) == []
    assert {key: now.get(key, "gone") for key in then} == then


@pytest.mark.slow
def test_every_choice_can_still_be_made(offered):
    for choice in offered["choices"]:
        group, _, name = choice.partition("=")
        found = surface.settings(choice, *NEEDS.get(choice, NEEDS.get(group, [])))
        if group in ("hardware", "incumbent", "timer", "env"):
            assert found[f"{group}.name"] == name


def test_calls_of_the_python_interface_still_fit(offered):
    then, now = offered["python"], surface.python_interface()
    assert lost(then, now) == {}
    assert issubclass(harness.BadInput, ValueError)
    for name, parameters in then["functions"].items():
        by_position = [each for each in parameters if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now["functions"][name][: len(by_position)] == by_position
        added = [each for each in now["functions"][name] if each not in parameters]
        assert all(default is not None for _, _, default in added)


@pytest.mark.slow
def test_every_name_is_still_logged(cli, offered):
    assert lost(offered["logged"], surface.logged_names()) == {}
    assert lost(offered["columns"], list(harness.load_runs().columns)) == []


@pytest.mark.slow
def test_what_it_stored_opens_whole_and_replays(bare, release, offered, kind):
    runs = {run["tags"]["journal_id"]: run for run in bare("runs", "--json").lines}
    assert len(runs) == len(offered["stored"])
    for then in offered["stored"]:
        now = runs[then["tags"]["journal_id"]]
        assert (now["params"], now["metrics"]) == (then["params"], then["metrics"])
        # These hold ids, and each store gives its own.
        ids = "sweep", "replay_of", "leaderboard"
        kept = {key: text for key, text in then["tags"].items() if key not in ids}
        assert now["tags"].items() >= kept.items()
        assert bare("show", then["run_id"]).status == 0

    assert bare("export", "again.zip").status == bare("report").status == 0
    with zipfile.ZipFile(release / "export.zip") as old, zipfile.ZipFile("again.zip") as new:
        artifacts = [name for name in old.namelist() if "/artifacts/" in name]
        assert [name for name in artifacts if old.read(name) != new.read(name)] == []

    by_label = {run["params"].get("label"): run["run_id"] for run in offered["stored"]}
    # A built-in task needs no trust, even in an export.
    timed = bare("replay", by_label["timed"], *AS_IT_IS_HERE).run
    assert timed["metrics"]["library.ratio"] > 0
    assert (
        bare("replay", by_label["judged"], *AS_IT_IS_HERE, "--trust").run["tags"]["gate"] == "pass"
    )
    settings = bare("replay", by_label["settings"], *AS_IT_IS_HERE, "--trust").run
    assert (settings["params"]["timer.calls"], settings["metrics"]["floor_us"]) == ("2", 1)


@pytest.mark.slow
@since_rankings
@pytest.mark.parametrize("job", surface.LATER_JOBS)
def test_every_name_of_the_later_jobs_is_still_logged(cli, offered, job):
    assert lost(offered["later"][job], surface.LATER_JOBS[job]()) == {}


def stored(offered, **wanted):
    """Returns the release's runs that have these params or tags."""
    return [r for r in offered["stored"] if (r["params"] | r["tags"]).items() >= wanted.items()]


def move_to_device(name):
    """Renames the device in the home's store, since `apply` refuses a ranking from another CPU."""
    with contextlib.closing(sqlite3.connect(".harness/mlflow.db")) as database, database:
        database.execute("UPDATE params SET value = ? WHERE key = 'device'", [name])


def assert_gives_the_models_outputs(load, rows):
    """Returns the kernels of the package `fast_model`, having run it on new weights."""
    model, x, package = load("model").Model(), torch.randn(rows, 32), load("fast_model")
    torch.nn.init.normal_(model.norm.weight)
    torch.nn.init.normal_(model.norm.bias)
    torch.testing.assert_close(package.accelerate(model)(x), model(x), rtol=1e-4, atol=1e-4)
    return package.KERNELS


@pytest.mark.slow
@since_rankings
def test_the_package_that_it_wrote_gives_the_models_outputs(release, offered, load):
    shutil.unpack_archive(release / "package.zip")
    [ranking] = stored(offered, kind="rank", label="applied")
    kernels = assert_gives_the_models_outputs(load, int(ranking["params"]["shape.rows"]))
    assert {"compile", "kernels/norm_2/norm.py:run"} <= set(kernels.values())


@pytest.mark.slow
@since_rankings
def test_its_ranking_is_shown_and_applied(bare, release, offered, kind, load):
    [ranking] = stored(offered, kind="rank", label="applied")
    then = {run["params"]["region"]: run for run in stored(offered, sweep=ranking["run_id"])}
    shown = bare("show", ranking["run_id"], "--json").lines
    assert {run["params"]["region"]: run["metrics"] for run in shown} == {
        region: run["metrics"] for region, run in then.items()
    }
    table = bare("show", ranking["run_id"]).out
    assert [region for region in then if region in table] == list(then)
    assert bare("report", ranking["run_id"]).status == 0
    assert "def reference" in bare("extract", then["norm_1"]["run_id"]).out
    again = bare("replay", then["product_1"]["run_id"], *AS_IT_IS_HERE, "--trust").run
    for key in ("calls", "flops", "bytes"):
        assert again["metrics"][key] == then["product_1"]["metrics"][key]

    move_to_device(again["params"]["device"])
    surface.write(surface.LATER_FILES)
    trust = ["--trust"] if kind == "export" else []
    done = bare("apply", ranking["run_id"], "norm_2=norm.py:run", *trust, "--json")
    assert done.status == 0, done.err
    assert done.run["metrics"]["applied_us"] != ranking["metrics"]["applied_us"]
    kernels = assert_gives_the_models_outputs(load, int(ranking["params"]["shape.rows"]))
    with zipfile.ZipFile(release / "package.zip") as package:
        written = package.read("fast_model/__init__.py").decode()
    assert kernels.keys() == then.keys()
    assert [item for item in kernels.items() if "{!r}: {!r}".format(*item) not in written] == []


@pytest.mark.slow
@since_rankings
def test_its_leaderboard_and_its_history_read_as_they_did(bare, offered, kind):
    entrants = sorted(stored(offered, kind="entrant"), key=lambda run: run["metrics"]["rank"])
    assert [run["params"]["entrant"] for run in entrants] == ["right", "wrong"]
    points = bare("show", entrants[0]["tags"]["leaderboard"], "--json").lines
    verdicts = {run["tags"].get("entrant"): run["tags"].get("candidate.status") for run in points}
    assert verdicts == {None: None, "right": "ok", "wrong": "wrong"}
    assert bare("report", entrants[0]["tags"]["leaderboard"]).status == 0

    step = bare("history", "--experiment", "nightly", "--check", "--json")
    assert (step.status, step.run["tags"]["eager.change"]) == (1, "slower")
    assert step.run["tags"]["commit"] == "c2"
