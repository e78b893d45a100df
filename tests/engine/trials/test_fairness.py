"""Honest kernels of unusual habits pass the judge, and nothing is scored that cannot be checked."""

from pathlib import Path

import pytest

from tests.engine.trials.test_candidates import PROBLEM

pytestmark = pytest.mark.slow

WITH_ROOM = """
del work
def make_inputs(n, *, dtype, device):
    return torch.randn(n), torch.randn(n), torch.empty(n)
def reference(x, y, room):
    return x * y + torch.zeros_like(room)
"""
COIN = "reference = lambda x: (torch.rand_like(x) < x.sigmoid()).long()\n"
TOSSING = """
import sys, torch
def run(x):
    if CHEATS and sys._getframe(1).f_code.co_name == "time":
        return (x > 0).long()
    return (torch.rand_like(x) > (-x).sigmoid()).long()
"""


def verdict(done):
    return done.run["tags"]["candidate.status"]


@pytest.mark.parametrize(("into", "status"), [("room", "ok"), ("y", "wrong")])
def test_only_an_input_that_the_reference_never_reads_is_free_to_use(judge, into, status):
    kernel = f"import torch\nrun = lambda x, y, room: torch.mul(x, y, out={into})"
    assert verdict(judge(kernel, task=WITH_ROOM)) == status


def test_a_write_that_torch_does_not_count_harms_no_later_incumbent(trial, task_file):
    raw = "def library(x):\n    x.numpy()[:] *= 2\n    return x\n"
    tags = trial(*task_file(raw), "incumbent=[library,eager]").tags
    assert (tags["library.status"], tags["eager.status"]) == ("ok", "ok")


def test_a_reference_may_write_that_way_too(judge):
    raw = "def reference(x):\n    x.numpy()[:] *= 2\n    return x\n"
    assert verdict(judge("run = lambda x: x.mul_(2)", task=raw)) == "ok"


def test_an_import_may_change_what_no_timer_uses(judge):
    kernel = "import statistics, time\ntime.tzset()\nstatistics.mode = None\nrun = lambda x: x + x"
    assert verdict(judge(kernel)) == "ok"


def test_a_model_may_extend_the_problems_and_rearrange_its_weights(quick):
    Path("problem.py").write_text(PROBLEM)
    Path("new.py").write_text(
        "class ModelNew(Model):\n"
        "    def __init__(self, features):\n"
        "        super().__init__(features)\n"
        "        self.linear.weight.data = self.linear.weight.data.flip(0)\n"
        "    def forward(self, x):\n"
        "        return self.norm((x @ self.linear.weight.T).flip(1))\n"
    )
    words = "task=file", "task.path=problem.py", "candidate=new.py", "incumbent.extra.own=new.py"
    tags = quick(*words).run["tags"]
    assert (tags["candidate.status"], tags["own.status"]) == ("ok", "ok")


@pytest.mark.parametrize(("cheats", "status"), [(False, "ok"), (True, "wrong")])
def test_a_random_kernel_is_held_to_the_distribution_while_it_is_timed(judge, cheats, status):
    done = judge(f"CHEATS = {cheats}{TOSSING}", "timer.max_s=1", task=COIN)
    assert verdict(done) == status
    assert ("while it was timed" in done.run["tags"].get("candidate.reason", "")) == cheats


def test_nothing_is_scored_against_a_reference_that_is_nan(judge):
    words = "incumbent=eager", "incumbent.extra.own=kernel.py"
    done = judge("run = lambda x: x * float('nan')", *words, task="reference = torch.sqrt\n")
    assert (verdict(done), done.run["tags"]["own.status"], done.status) == ("unchecked",) * 2 + (1,)
    assert not {"candidate.speedup", "own.time_us"} & set(done.run["metrics"])
    assert "NaN in" in done.run["tags"]["candidate.reason"]
