"""Of two cuts of the same operators, a ranking keeps the faster."""

import pytest

from harness.analysis.regions import in_rank_order, sums_of, winner
from harness.core.measurement import Outcome, Timing
from harness.core.run import Run
from harness.pipeline.apply import _dropped
from harness.report.regions import ranking_text
from harness.system.errors import BadInput
from tests.kit import measurement_of, timed


def region(name, us, way=None):
    cut = {"cut.of": "swiglu_1", "cut.way": way, "cut.regions": "2"} if way else {}
    metrics = {"calls": 2, "time_us": us, "eager.time_us": us} if us else {}
    return Run(name, params={"region": name}, metrics=metrics, tags=cut | {"best": "liger"})


def runs_with(split_us):
    whole = [region("product_1", 60, "whole"), region("swiglu_1", 40, "whole")]
    split = [region(f"product_{at}", us, "split") for at, us in enumerate(split_us, 2)]
    return [region("norm_1", 7), *whole, *split]


@pytest.mark.parametrize(
    ("split_us", "kept", "us"),
    [
        ((45, 45), {"product_2", "product_3"}, 90),
        ((50, 49), {"product_1", "swiglu_1"}, 100),  # a tie
        ((45, None), {"product_1", "swiglu_1"}, 100),  # a region failed
        ((45,), {"product_1", "swiglu_1"}, 100),  # the ranking was cut short
    ],
)
def test_only_the_faster_cut_is_in_the_rows_and_the_sums(split_us, kept, us):
    runs = runs_with(split_us)
    assert {each.region for each in in_rank_order(runs)} == {"norm_1", *kept}
    assert sums_of(runs)["regions_us"] == 2 * (7 + us)


def test_the_other_cut_is_still_shown():
    text = ranking_text(Run(), runs_with((45, 45))).replace("\\", "")
    assert "swiglu_1 as one region: 200.0 µs against 180.0" in text
    assert "swiglu_1 (liger, run swiglu_1)" in text


def test_a_kernel_of_the_users_decides_the_cut():
    runs = runs_with((45, 45))
    assert _dropped(runs, {}) == {"product_1", "swiglu_1"}
    assert _dropped(runs, {"swiglu_1": "k.py"}) == {"product_2", "product_3"}
    with pytest.raises(BadInput, match="two cuts of the same operators"):
        _dropped(runs, {"swiglu_1": "k.py", "product_2": "k.py"})


def test_a_kernel_that_only_gave_the_same_answer_is_not_applied():
    guess = Outcome("liger", "ok", timing=Timing((10,) * 10), is_guess=True)
    measurement = measurement_of([timed("eager", 100), timed("compile", 50), guess])
    assert winner("swiglu_1", 1, measurement, may_change=True).kernel == "compile"


def test_the_savings_are_never_more_than_the_model_takes():
    figures = {"calls": 2, "eager.time_us": 1500, "time_us": 500, "floor_us": 100}
    runs = [Run(params={"region": "a"}, metrics=figures | {"switch_us": 2000, "kernel_us": 800})]
    assert [sums_of(runs, 750)[key] for key in ("switch_us", "kernel_us")] == [500, 200]
    assert sums_of(runs, 4000)["switch_us"] == 2000
