"""What docs/development.md says of adding things, tried on a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import ROOT, TASK

pytestmark = pytest.mark.slow

TIMER = """
from harness.core.measurement import Timing
class Told:
    name, bare = "told", True
    def __init__(self, settings): self.us = settings.told_us
    def read(self, call, calls): return Timing((self.us,))
def create(device, settings): return Told(settings)
"""
# One process runs every command, which saves importing MLflow and torch for each.
COMMANDS = """
import contextlib, io, json, os, sys
from harness.cli.main import main
def harness(line):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        main([*line.split(), "--json"])
    return [json.loads(each) for each in out.getvalue().splitlines()] or err.getvalue()
new = "sweep=catalogue task=doubling hardware=cpu incumbent=eager timer=told timer.told_us=42"
found = {"first": harness(f"{new} note=a incumbent.effort=2")}
found["second"] = harness(f"{new} note=b incumbent.effort=2 seed=1")
found["by seed"] = harness("compare --by seed")
harness(f"{new} incumbent.effort=3 seed=2 experiment=other")
harness(f"{new} incumbent.effort=2 seed=3 experiment=other")
found["other effort"] = harness("compare --by seed")
harness("export runs.zip")
os.environ["HARNESS_HOME"] = "stranger"
harness("import runs.zip")
found["replay"] = harness(f"replay {found['first'][0]['run_id']}")
print(json.dumps(found))
"""


def test_a_task_a_timer_and_a_setting_each_take_one_file_and_their_yaml(move_to):
    move_to("stranger-home")
    move_to(".")
    shutil.move("stranger-home/.harness", "stranger")
    for name in ("harness", "conf"):
        shutil.copytree(ROOT / name, name)
    added = {
        "harness/engine/tasks/catalogue/doubling.py": TASK,
        "conf/task/doubling.yaml": "name: doubling",
        "harness/engine/timing/timers/told.py": TIMER,
        "conf/timer/told.yaml": "name: told",
    }
    for name, text in added.items():
        Path(name).write_text(text)
    request = Path("harness/core/request.py").read_text()
    for section, field in (
        ("TimerSettings", "told_us: float = setting(1.0, harmless=True)"),
        ("Incumbents", "effort: int = 1"),
        ("Request", "note: str | None = setting(None, role=Role.INCIDENTAL, harmless=True)"),
    ):
        head, start, rest = request.partition(f"class {section}:\n")
        fields, gap, tail = rest.partition("\n\n")
        request = f"{head}{start}{fields}\n    {field}{gap}{tail}"
    Path("harness/core/request.py").write_text(request)

    variables = os.environ | {"PYTHONPATH": str(Path.cwd())}
    found = json.loads(subprocess.check_output([sys.executable, "-c", COMMANDS], env=variables))
    [first] = found["first"]
    expected = {"task": "doubling", "timer": "told", "incumbent.effort": "2", "note": "a"}
    assert first["params"].items() >= expected.items()
    assert first["metrics"]["time_us"] == 42
    assert [each["tags"]["baseline"] for each in found["by seed"]] == [first["run_id"]]
    assert "differ in incumbent.effort (3, 2)" in found["other effort"]
    shown = [line for line in found["replay"].splitlines() if line.startswith("---")]
    assert (shown, "--trust" in found["replay"]) == (["--- incumbent.effort"], True)
