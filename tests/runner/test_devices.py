"""Several devices in one machine. Cores stand in for GPUs."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.runner.device_lock import holding_device
from harness.runner.pools import visible_gpus
from harness.system.observer import Observer
from tests.kit import BRIEF, TINY, artifacts_of, eventually, measurement_of, start


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.slow
def test_each_device_takes_one_point_at_a_time_and_has_its_own_ceilings(cli, steered, seen):
    for n in (1, 2):
        Path(f"hold-{n}").touch()
    launcher = start("-m", *steered, *BRIEF, "task.shape.n=1,2,3,4", "devices=0,1", "--json")
    try:
        assert eventually(lambda: len(seen()) == 2)
        Path("hold-2").unlink()
        assert eventually(lambda: len(seen()) == 4)  # while the first still holds its device
    finally:
        for held in Path().glob("hold-*"):
            held.unlink()
    runs = [json.loads(line) for line in launcher.communicate()[0].splitlines()]
    assert [run["params"]["shape.n"] for run in runs] == list("1234")
    stored = [json.loads((artifacts_of(run) / "measurement.json").read_text()) for run in runs]
    used = [(each["platform"]["device"]["identity"], each["ceilings"]) for each in stored]
    assert used[1] == used[2] == used[3]
    assert (used[0][0] != used[1][0], used[0][1] != used[1][1]) == (True, True)


@pytest.mark.slow
def test_devices_make_no_sweep_and_must_exist(quick):
    assert "sweep" not in quick(*TINY, "devices=0").run["tags"]
    assert quick(*TINY, "devices=0,999").refused("the cores go from 0 to")
    assert quick(*TINY, "devices=first").refused("such as 0,1")


def test_numbers_count_among_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab12,-1,2")
    assert visible_gpus(2) == ["5", "GPU-ab12"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert visible_gpus(2) == ["0", "1"]


@pytest.mark.slow
def test_a_run_waits_for_the_device_until_its_holder_is_killed(cli, steered, seen):
    Path("hold-1").touch()
    first = start(*steered, *BRIEF, "task.shape.n=1")
    assert eventually(seen)

    def kill_the_holder():
        """Returns how many runs had begun when the second said that it waits."""
        is_said = eventually(lambda: "waiting for another run" in sys.stderr.getvalue())
        begun = len(seen())
        first.kill()
        first.communicate()
        return is_said and begun

    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_the_holder)
        second = cli(*steered, *BRIEF, "task.shape.n=2")
    assert (killed.result(), second.status, len(seen())) == (1, 0, 2)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_meets_the_same_lock(monkeypatch):
    device, umask = measurement_of().platform.device, os.umask(0o077)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        monkeypatch.setenv("HARNESS_LOCKS", folder)

        def as_nobody():
            # Opened for writing, as filelock opens it.
            script = 'exec 9<>"$0" && flock --nonblock -E 75 9'
            command = ["sh", "-c", script, next(Path(folder).glob("*.flock"))]
            return subprocess.run(command, user="nobody", cwd=folder).returncode

        with holding_device(device, Observer()):
            os.umask(umask)
            assert as_nobody() == 75
        assert as_nobody() == 0


@pytest.mark.gpu
def test_a_sweep_on_all_gpus_gives_each_worker_one(cli, steered, seen):
    done = cli("-m", *steered, "incumbent=eager", "task.shape.n=1,2", "devices=all", "--json")
    assert (
        done.status,
        {visible.isdigit() or visible[:4] == "GPU-" for *_, visible in seen()},
    ) == (0, {True})
