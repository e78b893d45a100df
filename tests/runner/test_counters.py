"""The counted processes, under a stand-in for ncu that gives a report recorded on an H100."""

import os
import sys
from pathlib import Path

import pytest

from harness.runner import counters, trials
from tests.kit import ROOT, artifacts_of

pytestmark = pytest.mark.slow

NCU = f"""#!{sys.executable}
import os, subprocess, sys
words = sys.argv[1:]
if words[0] == "--import":
    lines = open({str(ROOT / "tests/core/planted_on_h100.csv")!r}).readlines()
    sys.exit(print("".join(lines[:3])))
if os.path.exists("forbidden"):
    sys.exit("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission")
assert words[words.index("--clock-control") + 1] == "none"
at = words.index("--export")
status = subprocess.call(words[at + 2 :])
open(words[at + 1], "wb").write(b"\\xff report")
sys.exit(status)
"""
NOTING_PROFILER = """
import contextlib
@contextlib.contextmanager
def profile():
    print(os.getpid(), file=open("profiled", "a"))
    yield
torch.cuda.profiler.profile = profile
"""


@pytest.fixture
def counted(judge, tmp_path, monkeypatch):
    (ncu := tmp_path / "bin/ncu").parent.mkdir()
    ncu.write_text(NCU)
    ncu.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ncu.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(trials, "Counting", lambda *given: counters.Counting(*given[:2], "sm_90"))
    words = "incumbent=eager", "counters=true"
    return lambda: judge("run = lambda x: x + x", *words, task=NOTING_PROFILER).run


def test_each_implementation_is_called_in_a_process_of_its_own_and_its_report_is_kept(counted):
    run = counted()
    assert len(set(Path("profiled").read_text().split())) == 2, run["tags"]
    for name in ("eager", "candidate"):
        assert run["metrics"][f"{name}.dram_read_bytes"] == 268_452_352
        assert (artifacts_of(run) / f"counters/{name}.ncu-rep").read_bytes() == b"\xff report"


def test_without_the_permission_the_run_stands_and_says_how_to_get_it(counted):
    Path("forbidden").touch()
    run = counted()
    assert "NVreg_RestrictProfilingToAdminUsers=0" in run["tags"]["warnings"]
    assert run["metrics"]["candidate.speedup"] > 0
