import math
import random

import pytest

from harness.analysis.compare.intervals import ratio_of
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
