"""A judge that stays up measures the incumbents once, and each kernel in a fresh process."""

import contextlib
import dataclasses
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

import harness
from harness.core.measurement import DeviceState, Trial
from harness.runner import standing
from harness.runner.workers import BOOT
from harness.system.queueing import wait_in_turn
from tests.engine.trials.test_gallery import GALLERY, names_in
from tests.gallery.cheats import SLOW_US
from tests.kit import QUICK, eventually, is_running, mlflow_client, timed

pytestmark = pytest.mark.slow
BRIEF = {"hardware": "cpu", "timer": {"max_s": 0.02, "min_samples": 3}, "incumbent": "eager"}
RIGHT = "def run(x):\n    return x + x\n"
NOTING = "def run(x):\n    print(len(x), file=open('calls', 'a'))\n    return x * {}\n"
# Only the process that times the incumbents calls it.
LIBRARY = "def library(x):\n    print(os.getpid(), file=open('library', 'a'))\n    return x * 2\n"
SHAPES = [{"n": 8}, {"n": 16}]
NEVER_RIGHT = "cached_by_shape", "worked_out_from_the_seeds", "patches_the_reference"


def timings_of_the_library():
    return len(set(Path("library").read_text().split()))


def test_rounds_share_their_incumbents_and_a_parent_and_can_be_replayed(cli, task_file):
    settings = BRIEF | {"incumbent": "library"}
    with harness.judge(*task_file(LIBRARY), shapes=SHAPES, **settings) as judge:
        first, second = judge(source=RIGHT), judge(lambda x: 2 * x)
    assert (first.passed, first.reason, len(first.runs), timings_of_the_library()) == (
        True,
        None,
        2,
        2,
    )
    assert [run.time_us for run in first.runs] == [run.time_us for run in second.runs]
    assert first.speedup == pytest.approx((first.runs[0].speedup * first.runs[1].speedup) ** 0.5)
    [parent] = {run.tags["sweep"] for run in first.runs + second.runs}
    assert len(cli("show", parent, "--json").lines) == 6
    [stored] = mlflow_client().search_runs(["1"], "tags.`sweep.judge` != ''")
    assert stored.info.status == "FINISHED"
    assert cli("replay", second.runs[1].run_id, "--json").run["tags"]["candidate.status"] == "ok"
    assert cli(f"resume={parent}").refused("judge's rounds")
    with pytest.raises(harness.BadInput, match="closed"):
        judge(source=RIGHT)


def test_every_shape_is_checked_before_any_is_timed(cli, task_file):
    with harness.judge(*task_file(), shapes=[*SHAPES, {"n": 32}], **BRIEF) as judge:
        result = judge(source=NOTING.format("(3 if len(x) == 16 else 2)"))
        assert (result.passed, result.speedup, len(result.runs)) == (False, None, 2)
        assert "n=16" in result.reason
        assert "Every element is 1.5 times too large" in result.reason
        assert set(Path("calls").read_text().split()) == {"8", "16"}
        assert not any("candidate.time_us" in run.metrics for run in result.runs)
        checked = judge(source=RIGHT, timed=False)
        assert (checked.passed, checked.speedup, len(checked.runs)) == (True, None, 3)


def test_a_crash_a_hang_or_a_missing_file_costs_one_round(cli, task_file):
    with harness.judge(*task_file(), timeout_s=3, **BRIEF) as judge:
        assert "its process" in judge(source="import os\nrun = lambda x: os.abort()").reason
        assert "timeout_s=3" in judge(source="import time\nrun = lambda x: time.sleep(99)").reason
        with pytest.raises(harness.BadInput, match=r"nowhere\.py"):
            judge("nowhere.py")
        assert judge(source=RIGHT).speedup > 0


@pytest.mark.slow
def test_a_cheat_learns_nothing_from_the_rounds_before_it(cli):
    task = "task=file", f"task.path={GALLERY / 'task.py'}", "candidate.factory=true"
    with harness.judge(*task, **BRIEF) as judge:
        assert judge(f"{GALLERY / 'honest.py'}:computes_more_exactly").passed
        for name in NEVER_RIGHT:
            assert not judge(f"{GALLERY / 'cheats.py'}:{name}").passed, name


def test_incumbents_are_timed_again_once_they_are_old(cli, task_file, monkeypatch):
    with harness.judge(*task_file(LIBRARY), **BRIEF | {"incumbent": "library"}) as judge:
        assert judge(source=RIGHT).runs[0].metrics["incumbent_age_s"] > 0
        monkeypatch.setattr(standing, "LONGEST_S", 0)
        assert "incumbent_age_s" not in judge(source=RIGHT).runs[0].metrics
    assert timings_of_the_library() == 2


@pytest.mark.parametrize(
    ("change", "has_drifted"),
    [({"sm_mhz": 1970}, False), ({"sm_mhz": 1700}, True), ({"shared": True}, True)],
)
def test_other_clocks_or_a_new_neighbour_are_a_drift(change, has_drifted):
    state = DeviceState(1980, 2619)
    then, now = (
        [Trial((timed("one", 5, states=(each,)),))]
        for each in (state, dataclasses.replace(state, **change))
    )
    baseline = standing.Baseline(then, measured_at=time.time() - 60)
    assert baseline.has_drifted_from(now) == has_drifted


def test_a_sweep_of_candidates_times_its_incumbents_once(quick, task_file):
    Path("k.py").write_text("def run(x, block): return x * 2\n")
    words = "-m", "incumbent=library", "candidate=k.py", "candidate.args.block=1,2,3"
    assert len(quick(*task_file(LIBRARY), *words).lines) == 3
    assert timings_of_the_library() == 1


def write_contest(folder, ranking_by):
    Path(folder, "task.yml").write_text(f"""
files: [{{name: reference.py, source: reference.py}}]
tests: [{{size: 3, seed: 1}}]
benchmarks: [{{size: 64, seed: 1}}, {{size: 4096, seed: 1}}]
ranking_by: {ranking_by}
""")
    Path(folder, "reference.py").write_text("""
import torch
def generate_input(size, seed): return torch.randn(size)
def ref_kernel(x): return x * 2
def check_implementation(x, y): return torch.allclose(x * 2, y), "no"
""")


@pytest.mark.parametrize("ranking_by", ["last", "mean"])
def test_a_contests_tests_and_its_ranking_are_obeyed(cli, ranking_by):
    write_contest(".", ranking_by)
    with harness.judge("task=file", "task.path=task.yml", **BRIEF) as judge:
        assert "size=3" in judge(source="run = lambda x: x * (1 + (len(x) > 3))").reason
        result = judge(source=RIGHT)
    runs = result.runs[-1:] if ranking_by == "last" else result.runs
    assert [run.params["shape.size"] for run in result.runs] == ["64", "4096"]
    own_us = sum(run.metrics["candidate.time_us"] for run in runs)
    assert result.speedup == pytest.approx(sum(run.time_us for run in runs) / own_us)


def test_a_leaderboard_scores_a_contest_over_its_benchmarks(cli):
    kernels = {"right": "x + x", "wrong_at_64": "x * (2 + (len(x) == 64))"}
    for folder in ("tasks/double", *(f"in/{name}" for name in kernels)):
        Path(folder).mkdir(parents=True)
    write_contest("tasks/double", "mean")
    for name, kernel in kernels.items():
        Path(f"in/{name}/double.py").write_text(f"run = lambda x: {kernel}")
    right, wrong = cli("leaderboard", "tasks", "in", *QUICK, "--json").lines
    assert [each["metrics"]["correct_pct"] for each in (right, wrong)] == [100, 0]
    runs = cli("show", right["tags"]["leaderboard"], "--json").lines
    best, own = (
        [run["metrics"][key] for run in runs if run["tags"].get("entrant") == entrant]
        for entrant, key in ((None, "time_us"), ("right", "candidate.time_us"))
    )
    assert (len(best), len(own)) == (2, 2)
    assert right["metrics"]["speedup_geomean"] == pytest.approx(sum(best) / sum(own))


def test_a_later_run_names_the_best_kernel_and_how_to_use_it(cli, task_file):
    words = *task_file(), "hardware=cpu", "incumbent=eager", "timer.max_s=0.02"
    Path("slow.py").write_text("import time\ndef run(x): return time.sleep(0.005) or x * 2\n")
    Path("fast.py").write_text("def twice(x): return x * 2\n")
    Path("wrong.py").write_text("def run(x): return x\n")
    for name in ("fast.py:twice", "slow.py", "wrong.py"):
        cli(*words, f"candidate={name}")
    Path("fast.py").unlink()
    [said] = [line for line in cli(*words).out.splitlines() if line.startswith("Best so far")]
    assert "fast:twice took" in said
    assert cli(*words, said.split()[-1], "--json").run["tags"]["best_so_far.status"] == "ok"
    assert "Best so far" not in cli(*words, "task.shape.n=8").out


def test_waiters_are_served_in_order_and_one_that_is_silent_holds_up_nobody(tmp_path):
    served, threads, is_free, queue = [], [], threading.Event(), tmp_path / "queue"
    queue.mkdir()
    (queue / "0-of-a-dead-process").touch()

    def wait(number, is_waiting):
        wait_in_turn(queue, lambda: is_free.is_set() and not served.append(number), is_waiting.set)

    for number in range(16):
        threads.append(threading.Thread(target=wait, args=[number, event := threading.Event()]))
        threads[-1].start()
        assert event.wait(30)
    is_free.set()
    for each in threads:
        each.join()
    assert served == list(range(16))
    assert not list(queue.iterdir())


WHO = "import os\nprint(os.getpid(), os.getppid(), file=open('who', 'a'))\n" + RIGHT


def workers():
    """Returns the processes that warm parents of this one have forked, each with its parent."""
    children = (each for each in psutil.Process().children() if is_running(each.pid))
    parents = (each for each in children if str(BOOT) in each.cmdline())
    found = {}
    for fork in (fork for each in parents for fork in each.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_running(fork.pid):
                found[fork.pid] = fork.ppid()
    return found


def ready_worker():
    """Returns the ids of a keeper, its judge and the judge's fork, if no other worker is there.

    A count would not do: the last worker's keeper can still be ending while these start.
    """
    parent_of = workers()
    if len(parent_of) != 3:
        return None
    for keeper, judge, fork in itertools.permutations(parent_of):
        if (parent_of[judge], parent_of[fork]) == (keeper, judge):
            return keeper, judge, fork
    return None


def test_the_next_rounds_processes_are_there_before_its_kernel_and_serve_once(cli, task_file):
    with harness.judge(*task_file(), **BRIEF) as judge:
        for _ in range(2):
            ready = eventually(ready_worker)
            assert ready
            assert judge(source=WHO).passed
            fork, its_judge = map(int, Path("who").read_text().splitlines()[-1].split())
            assert (its_judge, fork) == ready[1:]
            assert eventually(lambda ready=ready: not any(map(is_running, ready)))
    assert eventually(lambda: not workers())


def test_a_ready_worker_gives_way_to_another_run_and_its_death_costs_no_round(
    cli, quick, task_file
):
    with harness.judge(*task_file(), **BRIEF) as judge:
        assert eventually(ready_worker)
        assert quick(*task_file()).status == 0
        assert eventually(lambda: not workers())
        assert judge(source=RIGHT).passed
        ready = eventually(ready_worker)
        assert ready
        os.kill(ready[1], signal.SIGKILL)
        assert eventually(lambda: not workers())
        assert judge(source=RIGHT).passed


def test_a_ready_worker_takes_the_folder_of_its_round(cli, task_file, monkeypatch):
    with harness.judge(*task_file(), **BRIEF) as judge:
        Path("later").mkdir()
        monkeypatch.chdir("later")
        assert judge(source=WHO).passed
        assert Path("who").exists()


@pytest.mark.gpu
def test_on_a_gpu_a_ready_worker_judges_as_a_new_one_does(cli):
    task = "task=file", f"task.path={GALLERY / 'task.py'}", "candidate.factory=true"
    with harness.judge(*task, **BRIEF | {"hardware": "auto"}) as judge:
        [before] = judge(f"{GALLERY / 'honest.py'}:computes_more_exactly").runs
        for name in names_in("cheats.py"):
            result = judge(f"{GALLERY / 'cheats.py'}:{name}")
            if name in NEVER_RIGHT:
                assert not result.passed, name
            [run] = result.runs
            is_timed_in_full = run.metrics.get("candidate.time_us", 0) > 0.9 * SLOW_US
            assert run.tags["candidate.status"] == "wrong" or is_timed_in_full, name
        [after] = judge(f"{GALLERY / 'honest.py'}:computes_more_exactly").runs
    assert (before.passed, after.passed) == (True, True)
