import os
from pathlib import Path

import pytest

from harness.system.limits import MOST_FILE_BYTES, MOST_KEPT_OUTPUT, MOST_SHOWN_OUTPUT
from tests.kit import artifacts_of


@pytest.mark.parametrize(
    "words",
    [
        "seed=range(0,1000000000000)",
        "seed=range(0,101) repeats=range(1,101)",
        "sweep=catalogue seed=range(0,1000)",
    ],
)
@pytest.mark.slow
def test_a_sweep_of_too_many_points_is_refused(bare, words):
    assert bare("-m", *words.split()).refused("more than 10,000 points")


@pytest.mark.parametrize("key", ["task.path", "candidate.path"])
def test_a_huge_file_or_a_pipe_is_refused_unread(bare, key):
    with Path("huge.py").open("wb") as file:
        file.truncate(MOST_FILE_BYTES + 1)
    os.mkfifo("pipe.py")
    assert bare(f"{key}=huge.py").refused("larger than 16 MiB")
    assert bare(f"{key}=pipe.py").refused("a pipe or a device")


def test_a_flood_of_output_is_cut(quick, task_file):
    done = quick(*task_file("print('x' * 3_000_000, 'the end')"))
    assert (done.status, "is not shown" in done.err) == (0, True)
    assert len(done.err) < 2.1 * MOST_SHOWN_OUTPUT  # two workers load the task
    log = (artifacts_of(done.run) / "worker.log").read_text()
    assert (len(log), log[-8:]) == (MOST_KEPT_OUTPUT, "the end\n")
