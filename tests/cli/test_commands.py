import re
import subprocess
import sys

import pytest

import harness
from harness.cli.arguments import COMMANDS
from tests.kit import ROOT


def test_roofline_gives_floors_rates_and_shares(bare):
    words = "roofline --flops 3.4e11 --bytes 2.5e9 --dtype BFloat16 --hardware B200 --time-us 500"
    found = bare(*words.split(), "--json").run
    assert found["tags"]["bound"] == "memory"
    assert found["metrics"] == pytest.approx(
        {"flops": 3.4e11, "bytes": 2.5e9, "intensity": 136, "time_us": 500, "headroom": 1.6}
        | {"floor_us": 312.5, "memory_floor_us": 312.5, "compute_floor_us": 3.4e11 / 2250e6}
        | {"tflops": 680, "gbps": 5000, "memory_pct": 62.5, "compute_pct": 100 * 680 / 2250}
        | {"reachable_us": 312.5}
    )
    assert "reuses L2 can beat it" in bare(*words.split()).out


def test_roofline_follows_the_dtype():
    floors = [harness.roofline(75e6, dtype=d, hardware="b200").floor_us for d in ("fp32", "fp8")]
    assert floors == pytest.approx([1, 75 / 4500])


def test_roofline_without_work_gives_the_ceilings(bare):
    assert bare("roofline", "--hardware", "h200", "--json").run["metrics"]["read_gbps"] == 4800
    assert "copy" in bare("roofline", "--hardware", "cpu").out


@pytest.mark.parametrize(
    "words",
    ["--flops=-1", "--bytes=nan", "--flops=0", "--time-us=5", "--flops=1 --time-us=0", "--flops=x"],
)
def test_roofline_refuses_nonsense(bare, words):
    assert bare("roofline", "--hardware=h200", *words.split()).refused()


def test_tasks_lists_the_catalogue(bare):
    listed = [run["params"]["task"] for run in bare("tasks", "--json").lines]
    choices = {path.stem for path in (ROOT / "conf/task").glob("*.yaml")} - {
        "expr",
        "file",
        "hf",
        "timm",
        "trace",
    }
    table = (
        (ROOT / "docs/reference.md").read_text().split("\n## Built-in tasks")[1].split("\n## ")[0]
    )
    documented = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert listed == sorted(choices)
    assert {"gemm"} <= set(documented) <= set(listed)


def test_doctor_says_what_to_do(bare, monkeypatch):
    assert bare("doctor").status == 0
    monkeypatch.setenv("HARNESS_HOME", "/dev/null/home")
    done = bare("doctor")
    assert done.status == 1
    assert "Set HARNESS_HOME" in done.out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(bare, command):
    # The server's standard output is the protocol's.
    assert ("--json" in bare(command, "--help").out) == (command != "mcp")


@pytest.mark.parametrize("words", [["--help"], ["roofline", "--flops=1", "--hardware=b200"]])
def test_cheap_commands_import_nothing_heavy(words):
    code = f"import sys; from harness.cli.main import main; main({words}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "harness.cli.main" in loaded
    assert not {"torch", "mlflow", "hydra", "pandas", "scipy"} & set(loaded)
