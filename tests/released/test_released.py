"""What each release offered still works. A release's folder is never edited."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import harness
from tests.released import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
# What a choice cannot be composed without.
NEEDS = {
    "task=file": ["task.path=a.py"],
    "task=expr": ["task.expr=x", "task.inputs={x:[1]}"],
    "gate": ["candidate=a.py"],
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def offered(release):
    return json.loads((release / "surface.json").read_text())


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
@pytest.mark.parametrize("kind", ["home", "export"])
def test_what_it_stored_opens_whole_and_replays(bare, move_to, release, offered, kind):
    if kind == "home":
        shutil.unpack_archive(release / "home.zip", ".harness")
    else:
        move_to(".")
        assert bare("import", release / "export.zip").status == 0
    runs = {run["tags"]["journal_id"]: run for run in bare("runs", "--json").lines}
    assert len(runs) == len(offered["stored"])
    for then in offered["stored"]:
        now = runs[then["tags"]["journal_id"]]
        assert (now["params"], now["metrics"]) == (then["params"], then["metrics"])
        # These two hold ids, and each store gives its own.
        kept = {
            key: text for key, text in then["tags"].items() if key not in ("sweep", "replay_of")
        }
        assert now["tags"].items() >= kept.items()
        assert bare("show", then["run_id"]).status == 0

    assert bare("export", "again.zip").status == bare("report").status == 0
    with zipfile.ZipFile(release / "export.zip") as old, zipfile.ZipFile("again.zip") as new:
        artifacts = [name for name in old.namelist() if "/artifacts/" in name]
        assert [name for name in artifacts if old.read(name) != new.read(name)] == []

    by_label = {run["params"].get("label"): run["run_id"] for run in offered["stored"]}
    here = "env.torch=null", "env.triton=null", "--json"
    # A built-in task needs no trust, even in an export.
    timed = bare("replay", by_label["timed"], *here).run
    assert timed["metrics"]["library.ratio"] > 0
    assert bare("replay", by_label["judged"], *here, "--trust").run["tags"]["gate"] == "pass"
    settings = bare("replay", by_label["settings"], *here, "--trust").run
    assert (settings["params"]["timer.calls"], settings["metrics"]["floor_us"]) == ("2", 1)
