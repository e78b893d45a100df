"""Helpers compile one run's incumbents side by side. The CPU stands in for a GPU."""

import dataclasses
import threading
from pathlib import Path

import pytest

from harness.engine.timing.devices import open_device
from harness.engine.timing.turns import Turns
from harness.engine.trials.claims import Claims
from harness.runner import lanes
from harness.runner.helping import _stamp_of
from tests.inline import spec_for
from tests.kit import UNFLUSHED

# Each process that compiles says so, and waits until another has too.
MEETING = """
@torch.compiler.assume_constant_result
def meet():
    print(os.getpid(), file=open("compiling", "a"))
    while len(set(open("compiling").read().split())) < 2:
        time.sleep(0.02)
    return 2

def reference(x):
    return x * (meet() if torch.compiler.is_compiling() else 2)

def library(x):
    print(*filter(lambda pid: os.path.exists(f"/proc/{pid}"), pids()), file=open("alive", "a"))
    return x * 2

def pids():
    return set(open("compiling").read().split()) if os.path.exists("compiling") else ()
"""
# The second of them dies, once.
DYING = """
@torch.compiler.assume_constant_result
def meet(meet=meet):
    is_second = bool(pids()) and not os.path.exists("died")
    meet()
    if is_second and os.open("died", os.O_CREAT):
        os.abort()
    return 2
"""


def test_each_compile_goes_to_one_worker_and_the_runs_own_waits_for_it(tmp_path):
    own, helper, order = Claims(str(tmp_path)), Claims(str(tmp_path)), []
    own.wait_for("compile", Turns())
    with helper.helping_with("compile") as is_ours:
        assert not is_ours
    waiting = threading.Thread(
        target=lambda: (own.wait_for("autocast", Turns()), order.append("own"))
    )
    with helper.helping_with("autocast") as is_ours, helper.helping_with("autocast") as again:
        waiting.start()
        waiting.join(0.1)
        order.append("helper")
    waiting.join()
    assert (is_ours, again, order) == (True, False, ["helper", "own"])


@pytest.fixture
def helped(cli, task_file, monkeypatch, tmp_path):
    monkeypatch.setenv("HARNESS_WORKERS", "2")
    monkeypatch.setattr(lanes, "_is_gpu", lambda kind: True)

    def run(more, *words):
        brief = "incumbent=[compile,max_autotune,library]", "timer.max_s=0.01", "timeout_s=200"
        # Tests share their compile caches, and a task that those have seen gets no helpers.
        done = cli(*task_file(f"{MEETING}{more}# {tmp_path}\n"), *brief, *words, "--json")
        names = "compile", "max_autotune", "library"
        assert [done.run["tags"][f"{name}.status"] for name in names] == ["ok"] * 3, done.err
        return done.run

    return run


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_compiles_overlap_once_and_no_helper_is_left_when_timing_begins(helped, hardware):
    words = f"hardware={hardware}", *(UNFLUSHED if hardware == "cpu" else ())
    helped("", *words)
    assert len(set(Path("compiling").read_text().split())) == 2
    assert len(Path("alive").read_text().splitlines()[-1].split()) == 1
    helped("", *words, "task.shape.n=1024", "task.dtype=fp32")  # its defaults
    assert len(set(Path("compiling").read_text().split())) == 3


def test_what_one_card_has_compiled_does_not_count_for_another(tmp_path):
    spec = spec_for(["task=rmsnorm", "hardware=b200"], tmp_path)

    def stamp(name, identity):
        card = dataclasses.replace(open_device("cpu").info(), name=name, identity=identity)
        return _stamp_of(spec, card, {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})

    assert stamp("H100", "first") == stamp("H100", "second") != stamp("H200", "third")


@pytest.mark.slow
def test_a_death_among_helpers_costs_no_incumbent(helped):
    helped(DYING, "hardware=cpu", *UNFLUSHED)
    assert Path("died").exists()
