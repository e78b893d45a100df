import itertools

import pytest
import torch

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.timing.devices.cpu import Cpu
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import create_timer
from harness.engine.timing.timers._records import LostRecords, Record, split_calls, timing_of


def marker(launch):
    return Record(launch, "spin", 9, 0, 1)


def test_a_call_owns_what_it_launched_on_any_stream_however_late():
    flush = Record(1, "sum", 7, 0, 90_000)
    own = [Record(3, "a", 7, 1000, 4000), Record(4, "b", 8, 3000, 5000)]
    late = Record(5, "a", 8, 9000, 11_000)
    calls = split_calls([late, marker(6), flush, *own, marker(2)], {1, 2, 3, 4, 5, 6}, 1)
    timing = timing_of(calls)
    assert (timing.samples_us, timing.busy_us) == ((10.0,), (6.0,))
    assert [(k.name, k.launches, k.time_us) for k in timing.kernels] == [("a", 2, 5), ("b", 1, 2)]


@pytest.mark.parametrize("lost", [1, 2, 4])
def test_lost_records_are_noticed(lost):
    records = [marker(1), Record(2, "a", 7, 0, 5), Record(3, "b", 7, 5, 9), marker(4)]
    with pytest.raises(LostRecords):
        split_calls([each for each in records if each.launch != lost], {1, 2, 3, 4}, 1)


class Scripted:
    """A timer that reads whatever the call returns."""

    name, bare = "scripted", False

    def __init__(self):
        self.order = []

    def read(self, call, calls):
        self.order.append(call)
        return Timing(tuple(call() for _ in range(calls)))


class Foretold(Cpu):
    def elapsed_us(self, call):
        return call()


def test_implementations_take_turns_and_none_is_always_last():
    timer, calls = Scripted(), {"a": lambda: 100.0, "b": lambda: 200.0, "c": lambda: 300.0}
    timings = sample(calls, timer, Foretold(), TimerSettings(), matrix_work=False)
    assert timer.order == [calls[name] for name in "abcbcacab"]
    assert [each.time_us for each in timings.values()] == [100, 200, 300]


@pytest.mark.parametrize(
    ("us", "max_s", "readings", "samples"),
    [(2, 60, 1, 21), (250, 60, 1, 14), (1000, 60, 4, 12), (5000, 1e-9, 3, 3)],
)
def test_a_lone_call_is_read_in_as_few_short_bursts_as_will_do(us, max_s, readings, samples):
    timer, settings = Scripted(), TimerSettings(max_s=max_s)
    timing = sample({"a": lambda: us}, timer, Foretold(), settings, matrix_work=False)["a"]
    assert (len(timer.order), len(timing.samples_us)) == (readings, samples)


def test_sampling_goes_on_until_the_median_is_stable():
    values = itertools.chain(range(1000, 1400, 10), itertools.repeat(1200))
    settings = TimerSettings(max_s=60)
    timing = sample({"a": values.__next__}, Scripted(), Foretold(), settings, matrix_work=False)[
        "a"
    ]
    assert timing.time_us == 1200
    assert 40 < len(timing.samples_us) < 100


@pytest.mark.parametrize(("name", "calls", "samples"), [("best_of", 10, 5), ("loop", 40, 1)])
def test_bare_timers_follow_their_recipes(name, calls, samples):
    made, device = [], Cpu()
    timer = create_timer(name, device, TimerSettings())
    timings = sample(
        {"a": lambda: made.append(1)}, timer, device, TimerSettings(), matrix_work=False
    )
    assert (len(made), len(timings["a"].samples_us)) == (calls, samples)
    assert timings["a"].time_us == min(timings["a"].samples_us)


@pytest.mark.parametrize(("matrix_work", "rests_s"), [(True, [0.1, 0.06, 0.06]), (False, [])])
def test_a_gpu_rests_after_matrix_work(monkeypatch, matrix_work, rests_s):
    slept, device = [], Cpu()
    device.torch_device = torch.device("cuda")
    monkeypatch.setattr(device, "elapsed_us", lambda call: call())
    monkeypatch.setattr("time.sleep", slept.append)
    settings = TimerSettings(min_samples=3)
    sample({"a": lambda: 3000.0}, Scripted(), device, settings, matrix_work=matrix_work)
    assert slept[:3] == pytest.approx(rests_s)
