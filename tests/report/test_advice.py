"""What the terminal advises fits the run."""

import pytest

from harness.core.logged import run_of
from harness.core.measurement import Kernel, Outcome, Timing
from harness.core.verdict import verdict_of
from harness.core.work import Work
from harness.report.verdict import run_facts
from tests.kit import measurement_of, spec_of


def facts(us, kernels=1, moved=1e8, **work):
    """The floor is 100 µs."""
    timing = Timing((us,) * 10, (us,), (Kernel("k", kernels, us),))
    measurement = measurement_of([Outcome("eager", "ok", timing=timing, moved_bytes=moved)])
    spec = spec_of(Work(bytes=1e8, **work))
    run = run_of(spec, measurement, verdict_of(spec, measurement))
    return {label: str(text) for label, text in run_facts(run)}


@pytest.mark.parametrize(
    ("found", "sentence", "is_said"),
    [
        (facts(1500, kernels=6, moved=1.4e9), "Fuse it", True),
        (facts(1500), "Fuse it", False),
        (facts(300), "asynchronous pipelines", True),
        (facts(300, kernels=3, moved=3e8), "asynchronous pipelines", False),
        (facts(9000, kernels=900, moved=9e9, serial_products=512), "Fuse it", False),
    ],
)
def test_a_tiers_usual_advice_is_given_only_where_the_run_agrees(found, sentence, is_said):
    assert (sentence in found["Tier"]) == is_said


def test_a_time_far_under_the_floor_gets_no_tier_and_no_advice():
    assert facts(1)["Tier"] == "None can be given: the floor is wrong."


def test_a_chain_of_steps_says_that_its_floor_cannot_be_reached():
    found = facts(9000, serial_products=512)
    assert "a chain of 512 products" in found["Why"]
    assert "no kernel can reach the floor" in found["Caveat"]
