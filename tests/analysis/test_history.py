"""Steps in simulated histories, whose truth is known."""

import random

import pytest

from harness.analysis.history import series_in
from harness.core.run import Run

NOISE = 0.004  # between processes, as docs/method.md has it


def runs_of(times, params=lambda at: {}, tags=lambda at: {}):
    usual = {"task": "gemm", "device": "card", "timer": "trace"}
    return [
        Run(
            f"{at:032x}",
            "gemm",
            started_ms=at,
            params=usual | params(at),
            metrics={"floor_us": 50, **({"eager.time_us": us} if us else {})},
            tags={"eager.status": "ok" if us else "failed"} | tags(at),
        )
        for at, us in enumerate(times)
    ]


def noisy(seed, levels, noise=NOISE):
    rng = random.Random(seed)
    return [level * rng.gauss(1, noise) for level in levels]


def steps_in(times, **more):
    [series] = series_in(runs_of(times, **more), 0.02)
    return [(step.new.started_ms, step.change, step.stands) for step in series.steps]


@pytest.mark.parametrize("length", [10, 30, 200])
def test_a_step_of_three_percent_that_is_three_runs_old_is_found_and_a_steady_series_is_quiet(
    length,
):
    levels = [200] * (length - 3) + [206] * 3
    found = [steps_in(noisy(seed, levels)) == [(length - 3, "slower", True)] for seed in range(100)]
    alarms = [bool(steps_in(noisy(seed, [200] * length))) for seed in range(100, 200)]
    print(length, sum(found), sum(alarms))
    assert (sum(found) >= 97, sum(alarms) <= 2) == (True, True)


def test_a_series_that_is_noisier_than_usual_raises_few_alarms():
    assert sum(bool(steps_in(noisy(seed, [200] * 40, 0.02))) for seed in range(100)) <= 2


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([100] * 4 + [110] * 3 + [100], [(4, "slower", False), (7, "faster", False)]),
        ([100] * 4 + [110] * 3 + [105] * 2, [(4, "slower", True), (7, "faster", False)]),
        ([100] * 4 + [90] * 3 + [100] * 2, [(4, "faster", False), (7, "slower", True)]),
        ([100, 100, 130, 100, 100], []),
        ([100, 110], [(1, "slower", True)]),
        ([100] * 9 + [101.5] * 9, []),
        ([100], []),
    ],
)
def test_a_regression_stands_until_it_is_made_up_for(times, expected):
    assert steps_in(times) == expected


@pytest.mark.parametrize(("fixed_us", "stands"), [(2100, False), (2960, False), (9000, True)])
def test_a_fix_need_only_come_back_to_within_the_noise(fixed_us, stands):
    steps = steps_in([2100] * 2 + [80_000] * 2 + [fixed_us], tags=lambda at: {"caveats": "cpu"})
    assert steps == [(2, "slower", stands), (4, "faster", False)]


def test_a_noisy_series_passes_after_a_revert_and_fails_after_half_a_fix():
    def standing(last):
        series = (noisy(seed, [200] * 9 + [300] * 4 + [last] * 2, 0.02) for seed in range(100))
        steps = (steps_in(times, params=lambda at: {"timer": "loop"}) for times in series)
        return sum(any(stands for _, _, stands in each) for each in steps)

    assert standing(200) <= 2
    assert standing(250) == 100


def test_a_slower_card_is_a_step_and_no_regression():
    steps = steps_in([100] * 3 + [150] * 3, params=lambda at: {"device": "ab"[at > 2]})
    assert steps == [(3, "slower", False)]


def test_settings_that_are_measured_side_by_side_have_a_series_each():
    by_turns = runs_of([100, 150] * 4, lambda at: {"env": "ab"[at % 2]})
    swept = runs_of([100, 150], lambda at: {"env": "ab"[at % 2]}, lambda at: {"sweep": "one"})
    for runs in (by_turns, swept):
        found = [(each.name, each.steps) for each in series_in(runs, 0.02)]
        assert found == [("gemm env=a", []), ("gemm env=b", [])]


def test_a_lost_time_is_a_regression_and_a_disturbed_run_is_none():
    [lost] = series_in(runs_of([100, 100, None]), 0.02)
    shared = runs_of([100, 100, 200], tags=lambda at: {"caveats": "shared_gpu"} if at > 1 else {})
    assert (lost.has_regressed, series_in(shared, 0.02)[0].has_regressed) == (True, False)
