import dataclasses
import json

import pytest

from harness.core.codec import decode, to_json
from harness.core.logged import metrics_of, tags_of
from harness.core.measurement import DeviceState, Measurement, Outcome, Timing
from harness.core.statistics import median_noise
from harness.core.verdict import verdict_of
from harness.core.work import Work
from tests.kit import measurement_of, spec_of, timed


def verdict(*trials, **more):
    return verdict_of(spec_of(), measurement_of(*trials, **more))


def test_the_fastest_correct_incumbent_sets_the_tier():
    fast_but_wrong = Outcome("compile", "wrong", timing=Timing((110,)))
    found = verdict([timed("eager", 1500), timed("library", 300), fast_but_wrong])
    assert (found.best.name, found.tier, found.caveats) == ("library", "T3", ("incumbent_failed",))


def test_a_time_is_the_median_over_trials():
    assert verdict(*([timed("eager", us)] for us in (150, 900, 160))).time_us == 160


def test_an_incumbent_that_is_wrong_in_one_trial_has_no_time():
    found = verdict([timed("eager", 150)], [Outcome("eager", "wrong", "off by one")])
    assert (found.status, found.tier) == ("failed", None)
    assert "eager: off by one" in found.error


@pytest.mark.parametrize(
    ("outcome", "caveats"),
    [
        (timed("eager", 150), ()),
        (timed("eager", 90), ("below_floor",)),
        (timed("eager", 199.5), ("near_boundary",)),
        (timed("eager", 150, busy_us=(60,)), ("launch_bound",)),
        (timed("eager", 150, states=(DeviceState(throttling=("power_cap",)),)), ("throttled",)),
        (timed("eager", 150, states=(DeviceState(shared=True),)), ("shared_gpu",)),
    ],
)
def test_caveats(outcome, caveats):
    assert verdict([outcome, Outcome("library", "skipped")]).caveats == caveats


def test_a_library_is_logged_as_its_fastest_backend():
    backends = [timed("library.flash", 800), timed("library.cudnn", 450)]
    measurement = measurement_of([*backends, Outcome("library.math", "skipped")])
    found = verdict_of(spec_of(), measurement)
    assert metrics_of(spec_of(), found)["library.time_us"] == 450
    tags = tags_of(spec_of(), measurement, found)
    assert (tags["best"], tags["library.backend"], tags["tier"]) == ("library", "cudnn", "T2")


def test_the_interval_of_a_median_runs_between_order_statistics():
    # Of 100 samples, the binomial distribution puts the median between the 41st and the 60th.
    assert median_noise(range(1, 101)) == pytest.approx((60 - 41) / 2 / 50.5)
    assert median_noise([5.0]) is None


def test_a_measurement_survives_json():
    measurement = measurement_of([timed("eager", 1.5, states=(DeviceState(1980),))])
    assert decode(Measurement, json.loads(to_json(measurement))) == measurement


def test_a_clock_that_fell_in_fewer_than_half_of_the_readings_moved_no_median():
    low, usual = DeviceState(throttling=("power_cap",)), DeviceState()
    assert verdict([timed("eager", 150, states=(low, usual, usual))]).caveats == ()
    assert verdict([timed("eager", 150, states=(low, usual))]).caveats == ("throttled",)


@pytest.mark.parametrize(
    ("work", "us", "caveats"),
    [
        (Work(bytes=9e6), 50, ("launch_bound",)),
        (Work(bytes=1.1e7), 50, ()),
        (Work(bytes=1e8), 10, ("wrong_floor", "below_floor")),
        (Work(bytes=1e8, serial_products=512), 5000, ("serial_chain",)),
        (Work(bytes=1e8, serial_products=64), 5000, ()),
    ],
)
def test_caveats_of_the_floor(work, us, caveats):
    assert verdict_of(spec_of(work), measurement_of([timed("eager", us)])).caveats == caveats


def test_a_doubt_about_the_ceilings_reaches_the_verdict():
    measurement = measurement_of([timed("eager", 150)])
    doubted = dataclasses.replace(measurement.ceilings, caveats=("shared_gpu",))
    found = verdict_of(spec_of(), dataclasses.replace(measurement, ceilings=doubted))
    assert found.caveats == ("shared_gpu",)


def test_noise_is_logged_in_percent():
    found = verdict([Outcome("eager", "ok", timing=Timing(tuple(range(101, 201))))])
    assert metrics_of(spec_of(), found)["eager.noise_pct"] == pytest.approx(100 * 9.5 / 150.5)


@pytest.mark.parametrize(("moved", "logged"), [(9.5e7, 9.5e7), (8e7, None)])
def test_traffic_that_was_mostly_unseen_is_not_logged(moved, logged):
    found = verdict([dataclasses.replace(timed("eager", 150), moved_bytes=moved)])
    assert metrics_of(spec_of(), found).get("eager.bytes") == logged
