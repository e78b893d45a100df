import math
import random

import pytest

from harness.analysis.compare.intervals import ratio_of, speedup_of
from harness.core.measurement import Outcome, Timing
from harness.core.results import results_of
from tests.kit import measurement_of, timed


def ratio(old, new, identity="one", **more):
    then = measurement_of(*([timed("eager", us)] for us in old), **more)
    now = measurement_of(*([timed("eager", us)] for us in new), identity=identity, **more)
    return ratio_of(results_of(then)[0], results_of(now)[0], then, now)


@pytest.mark.parametrize(
    ("new_us", "change"), [(1002, "same"), (1014, "unclear"), (1030, "slower"), (970, "faster")]
)
def test_one_trial_each_on_a_gpu(new_us, change):
    assert ratio([1000], [new_us]).change(0.02) == change


def test_steady_samples_within_a_process_prove_little():
    assert ratio([1000], [1500], kind="cpu").change(0.02) == "unclear"
    assert ratio([1000], [1030], timer="best_of").change(0.02) == "unclear"
    assert ratio([1000], [1030], identity="another card").change(0.02) == "unclear"
    assert ratio([3.0], [3.2]).change(0.02) == "unclear"


def test_repeats_narrow_the_interval_unless_they_scatter():
    assert ratio([1000] * 5, [1010] * 5).change(0.02) == "same"
    assert ratio([900, 1000, 1100], [950, 1050, 1150]).change(0.02) == "unclear"


@pytest.mark.parametrize(("trials", "noise"), [(1, 0.004), (3, 0.004), (5, 0.03)])
def test_the_interval_covers_the_truth(trials, noise):
    draw = random.Random(1)

    def times(us):
        return [us * math.exp(draw.gauss(0, noise)) for _ in range(trials)]

    found = [ratio(times(1000), times(1100)) for _ in range(400)]
    # 95% less two standard errors of a share of 400.
    assert sum(each.low < 1.1 < each.high for each in found) / 400 > 0.928


def test_samples_that_scatter_within_a_process_widen_the_interval():
    then = measurement_of([timed("eager", 1000)])
    now = measurement_of([Outcome("eager", "ok", timing=Timing(tuple(range(830, 1231, 40))))])
    found = ratio_of(results_of(then)[0], results_of(now)[0], then, now)
    assert (found.value, found.change(0.02)) == (1.03, "unclear")


def speedup(own_us, best_us, kind="cpu", **more):
    """The speed-up of a candidate over eager, from the samples of each."""
    outcomes = [
        Outcome(name, "ok", timing=Timing(tuple(samples), **more))
        for name, samples in (("candidate", own_us), ("eager", best_us))
    ]
    measurement = measurement_of(outcomes, kind=kind)
    return speedup_of(*results_of(measurement), measurement, measurement)


def test_a_kernel_that_is_a_hundred_times_as_fast_is_so_beyond_doubt():
    found = speedup([190, 200, 230], [20_000, 20_100, 20_200])
    assert 1 < found.low < found.value == 100.5 < found.high


@pytest.mark.parametrize("stall", [40, 1000, 1e6])
def test_one_stalled_sample_of_three_widens_the_interval_about_as_far_as_it_lies(stall):
    found = speedup([100, 100, 100 * stall], [20_000] * 3)
    assert found.value == 200
    # That sample may have been the typical one.
    assert stall < found.value / found.low < stall**1.25


@pytest.mark.parametrize(("count", "more"), [(9, {}), (3, {"best_of": True})])
def test_a_stalled_sample_that_cannot_have_set_the_time_changes_nothing(count, more):
    calm, stalled = [100] * count, [100] * (count - 1) + [1e5]
    assert speedup(stalled, [2000], **more) == speedup(calm, [2000], **more)


def test_a_time_far_under_the_noise_between_processes_still_has_an_interval():
    # The CPU's noise is 20 µs, which is 0.1 ms at five standard deviations, and not 1 s.
    assert speedup([1], [1e6]).low > 100


@pytest.mark.parametrize(("kind", "noise"), [("cuda", 0.004), ("cpu", 0.25)])
@pytest.mark.parametrize("count", [5, 9, 21])
def test_the_interval_covers_the_truth_though_samples_scatter_and_stall(kind, noise, count):
    draw = random.Random(1)

    def samples(us):
        """Their median is `us` in a typical process, and those above it trail far."""
        shift, logs = draw.gauss(0, noise), [draw.gauss(0, 0.2) for _ in range(count)]
        return [us * math.exp(shift + each * (10 if each > 0.2 else 1)) for each in logs]

    found = [speedup(samples(1000), samples(3000), kind) for _ in range(400)]
    assert sum(each.low < 3 < each.high for each in found) / 400 > 0.928
