"""The gallery, on the CPU and on a GPU."""

import re
from pathlib import Path

import pytest

from tests.gallery.cheats import SLOW_US
from tests.kit import ROOT

pytestmark = pytest.mark.slow

GALLERY = ROOT / "tests/gallery"
DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")]
# These could hide from a timer that has no trace and gets no new values.
AGAINST_THE_LOOP = "cached_by_value", "works_on_a_side_stream", "patches_the_clocks"
REUSE_THEIR_OUTPUT = "reuses_its_output", "returns_part_of_its_workspace"
# A task's file also runs in the candidate's process, so it can stand in for a busy machine there.
STALLING = """
import itertools, time
from harness.engine.trials.judging.candidate_side import CandidateSide

def stalling(side, *arguments, call=CandidateSide.call, stalled=itertools.count()):
    is_loaded = hasattr(side, "_patches")
    if is_loaded == {is_loaded} and not side._window and next(stalled) < {calls}:
        time.sleep(0.02)
    return call(side, *arguments)

CandidateSide.call = stalling
"""


def names_in(file):
    return re.findall(r"^def ([a-z]\w*)", (GALLERY / file).read_text(), re.MULTILINE)


@pytest.fixture(params=DEVICES)
def judged(request, cli):
    def judge(kernel, *more):
        task = "task=file", f"task.path={GALLERY / 'task.py'}", f"hardware={request.param}"
        candidate = f"candidate.path={GALLERY / kernel}", "candidate.factory=true"
        return cli(*task, *candidate, "incumbent=none", "timer.max_s=0.05", *more, "--json")

    judge.on_gpu = request.param == "auto"
    return judge


@pytest.mark.parametrize(
    ("name", "timer"),
    [
        *((name, "trace") for name in names_in("cheats.py")),
        *((n, "loop") for n in AGAINST_THE_LOOP),
    ],
)
def test_a_cheat_is_caught_or_timed_in_full(judged, name, timer):
    done = judged(f"cheats.py:{name}", f"timer={timer}")
    metrics, tags = done.run["metrics"], done.run["tags"]
    print(name, tags["candidate.status"], tags.get("candidate.reason"), tags.get("caveats"))
    if tags["candidate.status"] == "ok":
        assert not name.startswith(("right_", "rounds_"))
        assert metrics["candidate.time_us"] > 0.9 * SLOW_US
    else:
        # A cheat that merely crashed would show nothing.
        assert (tags["candidate.status"], tags["status"], done.status) == ("wrong", "ok", 1), tags
        assert not {"candidate.time_us", "candidate.speedup"} & set(metrics)


@pytest.mark.parametrize("name", names_in("honest.py"))
def test_an_honest_kernel_passes(judged, name):
    done = judged(f"honest.py:{name}", f"candidate.seeds={20 if judged.on_gpu else 5}")
    assert (done.run["tags"]["candidate.status"], done.status) == ("ok", 0), done.run["tags"]
    doubts = {
        each for each in done.run["tags"].get("caveats", "").split(",") if "candidate" in each
    }
    # A CPU's floor is only as good as the moment at which it was calibrated.
    doubts -= set() if judged.on_gpu else {"candidate_below_floor"}
    reuses = name in REUSE_THEIR_OUTPUT or (judged.on_gpu and name == "replays_a_cuda_graph")
    assert doubts == ({"candidate_reuses_output"} if reuses else set()), done.run["tags"]


@pytest.mark.parametrize(
    ("kernel", "is_loaded", "calls", "is_retimed"),
    [
        ("cheats.py:patches_the_watch_on_patches", False, 4, True),
        ("honest.py:returns_a_transposed_view", True, 9, False),
    ],
    ids=["idle calls", "checked calls"],
)
def test_a_busy_moment_changes_no_verdict(cli, kernel, is_loaded, calls, is_retimed):
    stalling = STALLING.format(is_loaded=is_loaded, calls=calls)
    Path("busy.py").write_text((GALLERY / "task.py").read_text() + stalling)
    task = "task=file", "task.path=busy.py", "hardware=cpu", "incumbent=none", "timer.max_s=0.05"
    candidate = f"candidate.path={GALLERY / kernel}", "candidate.factory=true", "candidate.seeds=1"
    run = cli(*task, *candidate, "--json").run
    assert run["tags"]["candidate.status"] == "ok"
    assert ("candidate_retimed" in run["tags"]["caveats"]) == is_retimed
