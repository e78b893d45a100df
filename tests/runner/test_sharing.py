"""Several points of a sweep on one device. The CPU stands in for a GPU, unless a test needs one."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import harness
from harness.core.device import DeviceInfo
from harness.core.events import Need
from harness.core.measurement import Kernel, Outcome, Timing, Trial
from harness.engine.timing.turns import Turns
from harness.runner import lanes
from harness.runner.device_lock import holding_device, is_wanted
from harness.runner.sharing import SharedDevice
from harness.runner.workers import WorkerError
from harness.system.observer import Observer
from tests.kit import QUICK, eventually

CARD = DeviceInfo("cuda", "card", "one card", 80 * 10**9, 0, 1, (), "sm_90")


def test_nobody_works_during_a_quiet_turn_but_those_that_compile_go_on():
    shared, holding, seen = SharedDevice(), {}, []

    def work(number):
        with shared.seat(CARD, 0, Observer()) as seat, seat.with_a_worker():
            for need in (Need.SHARED, Need.NOTHING, Need.QUIET, Need.NOTHING, Need.QUIET):
                seat.wait_for(need)
                holding[number] = need
                time.sleep(0.1 * (number % 3) if need is Need.NOTHING else 0.004)
                seen.append(list(dict(holding).values()))
                del holding[number]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))
    quiet = [each for each in seen if Need.QUIET in each]
    assert all(each.count(Need.QUIET) == 1 and Need.SHARED not in each for each in quiet)
    assert any(Need.NOTHING in each for each in quiet)
    assert any(each.count(Need.SHARED) > 1 for each in seen)


def test_a_turn_tells_how_many_other_workers_have_the_device_open():
    shared = SharedDevice()
    with shared.seat(CARD, 0, Observer()) as one, shared.seat(CARD, 0, Observer()) as other:
        assert (one.wait_for(Need.NOTHING), one.had_company) == (0, False)
        with other.with_a_worker():
            assert other.wait_for(Need.QUIET) == 1
        assert one.wait_for(Need.QUIET) == 0
    assert (one.had_company, one.had_busy_host, other.had_busy_host) == (True, False, True)


def sit(shared, seated, tensor_bytes=0):
    with shared.seat(CARD, tensor_bytes, Observer()):
        seated.append("point")


def test_a_point_that_would_not_fit_waits_for_the_others():
    shared, seated = SharedDevice(), []
    with ThreadPoolExecutor() as pool, shared.seat(CARD, 8 * 10**9, Observer()):
        pool.submit(sit, shared, seated, 10**9).result(60)
        large = pool.submit(sit, shared, seated, 8 * 10**9)
        time.sleep(0.1)
        assert not large.done()
    assert len(seated) == 2


def test_another_run_that_waits_for_the_device_comes_before_the_next_point():
    shared, seated = SharedDevice(), []

    def other_run():
        with holding_device(CARD, Observer()):
            seated.append("other run")

    with ThreadPoolExecutor() as pool, shared.seat(CARD, 0, Observer()):
        pool.submit(other_run)
        assert eventually(lambda: is_wanted(CARD))
        pool.submit(sit, shared, seated)
        time.sleep(0.1)
    assert seated == ["other run", "point"]


def test_a_point_that_waits_for_its_own_sweep_does_not_blame_another_run():
    observer, said = Observer(), []
    observer.step = said.append

    def wait():
        with holding_device(CARD, observer):
            pass

    with ThreadPoolExecutor() as pool, holding_device(CARD, Observer()):
        pool.submit(wait)
        assert eventually(lambda: said)
    assert said[0] == "waiting for another point on card"


def test_closing_ends_a_wait():
    shared = SharedDevice()
    with shared.seat(CARD, 0, Observer()) as one, shared.seat(CARD, 0, Observer()) as other:
        one.wait_for(Need.QUIET)
        threading.Timer(0.05, shared.close).start()
        with pytest.raises(WorkerError, match="stopped"):
            other.wait_for(Need.SHARED)


@pytest.mark.parametrize(
    ("time_us", "facts", "is_redone"),
    [
        (105, {"had_company", "had_busy_host"}, False),  # two kernels leave a gap
        (130, {"had_company", "had_busy_host"}, True),
        (130, {"had_company"}, False),
        (100, {"had_company", "fell_short"}, True),
        (100, {"fell_short"}, False),
    ],
)
def test_what_the_others_may_have_changed_is_redone(time_us, facts, is_redone):
    timing = Timing((time_us,), (100,), (Kernel("k", 2, 100),))
    with SharedDevice().seat(CARD, 0, Observer()) as seat:
        vars(seat).update(dict.fromkeys(facts, True))
    assert seat.may_have_suffered([Trial((Outcome("eager", "ok", timing=timing),))]) == is_redone


def test_gaps_in_a_call_that_was_queued_ahead_are_not_the_hosts():
    timing = Timing((130,), (100,), (Kernel("k", 2, 100),), is_queued=True)
    with SharedDevice().seat(CARD, 0, Observer()) as seat:
        seat.had_company = seat.had_busy_host = True
    assert not seat.may_have_suffered([Trial((Outcome("eager", "ok", timing=timing),))])


def test_a_compile_lets_go_of_the_device_and_tuning_within_it_needs_quiet(monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    asked = []
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda: asked.append("tuning"), raising=False)

    def backend(graph, inputs):
        benchmarker.benchmark_gpu()
        return lambda x: (asked.append("running"), graph(x))[1]

    with Turns(lambda need: asked.append(need.value) or 0).following_compilers():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert asked == ["nothing", "quiet", "tuning", "nothing", "shared", "running"]


def test_a_task_that_has_cudnn_search_keeps_the_device_quiet(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with Turns(lambda need: asked.append(need.value) or 0).following_compilers():
        torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
        assert asked == ["quiet"]


# Making inputs takes until three points have begun. The third fails the first time.
MEETING = """
def make_inputs(n, *, dtype, device):
    if device.type != "meta":
        with open("seen", "a") as file:
            print(n, os.getpid(), file=file)
        while len({line.split()[0] for line in open("seen")}) < 3:
            time.sleep(0.02)
        if n == 3 and not os.path.exists("failed"):
            open("failed", "w")
            raise MemoryError
    return (torch.randn(n, dtype=dtype, device=device),)
"""


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_sweeps_points_overlap_and_one_that_fails_beside_others_is_redone(
    cli, task_file, seen, monkeypatch, hardware
):
    monkeypatch.setenv("HARNESS_WORKERS", "3")
    monkeypatch.setattr(lanes, "_is_gpu", lambda kind: True)
    words = f"hardware={hardware}", "incumbent=eager", "timer.max_s=0.01", "timeout_s=120"
    done = cli("-m", *task_file(MEETING), "task.shape.n=1,2,3,4", *words, "--json")
    assert [run["tags"]["eager.status"] for run in done.lines] == ["ok"] * 4
    assert len({pid for n, pid in seen() if n == "3"}) == 2


@pytest.mark.slow
def test_a_cpu_and_a_candidate_are_never_shared(cli, steered, seen, monkeypatch):
    monkeypatch.setenv("HARNESS_WORKERS", "2")
    monkeypatch.setattr(lanes, "SharedDevice", None)
    words = "-m", *steered, "task.shape.n=1,2", "hardware=cpu", "timer.max_s=0.01"
    assert cli(*words, "incumbent=eager").status == 0
    monkeypatch.setattr(lanes, "_is_gpu", lambda kind: True)
    Path("k.py").write_text("run = lambda x: 2 * x")
    assert cli(*words, "incumbent=none", "candidate.path=k.py", "candidate.timed=false").status == 0


@pytest.mark.slow
def test_a_worker_keeps_its_share_until_it_has_ended(cli, steered, monkeypatch):
    """Its end frees its memory, which must not fall into another's timing."""
    needs, grant = defaultdict(list), SharedDevice.grant
    monkeypatch.setenv("HARNESS_WORKERS", "2")
    monkeypatch.setattr(lanes, "_is_gpu", lambda kind: True)
    monkeypatch.setattr(
        SharedDevice, "grant", lambda *given: needs[given[1]].append(given[2]) or grant(*given)
    )
    assert cli("-m", *steered, "task.shape.n=1,2", *QUICK).status == 0
    assert list(needs.values()) == [[Need.SHARED, Need.QUIET, Need.SHARED]] * 2


@pytest.mark.slow
def test_a_live_models_regions_are_measured_side_by_side(cli, monkeypatch):
    seats, seat = [], SharedDevice.seat
    monkeypatch.setenv("HARNESS_WORKERS", "2")
    monkeypatch.setattr(lanes, "_is_gpu", lambda kind: True)
    monkeypatch.setattr(SharedDevice, "seat", lambda *given: seats.append(given) or seat(*given))
    model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4))
    frame = harness.rank(model, torch.randn(4, 8), incumbent="eager", timer={"max_s": 0.01})
    assert (list(frame.status), len(seats)) == (["ok", "ok"], 2)


def test_the_number_of_workers_must_be_one_or_more(quick, steered, monkeypatch):
    monkeypatch.setenv("HARNESS_WORKERS", "0")
    assert quick("-m", *steered, "task.shape.n=1,2").refused("HARNESS_WORKERS", "above zero")
