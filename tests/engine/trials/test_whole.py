"""The bound within which `apply` takes a model's outputs to be right."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from harness.core.events import ModelTimed
from harness.engine.timing.devices import open_device
from harness.engine.trials.whole import time_applied
from tests.kit import spec_of

FP32_ROUNDING = 2e-5  # as docs/method.md has it


def applied(region, x, dtype, error):
    """Returns the verdict on a model of one region, whose kernel is off by this share."""
    kernels = {"eager": region, "own": lambda x: region(x).float() * (1 + error)}
    package = SimpleNamespace(
        KERNELS={"region": "own"},
        RANDOM=[],
        kernel=lambda _, name: kernels[name],
        bind=lambda _, chosen: chosen["region"],
    )
    spec, events = dataclasses.replace(spec_of(), dtype=dtype), []
    time_applied(region, (x,), package, spec, open_device("cpu"), events.append)
    return {each.time.name: each.time for each in events if isinstance(each, ModelTimed)}["applied"]


@pytest.mark.parametrize(("times", "is_right"), [(2.8, True), (3.2, False)])
def test_outputs_may_be_off_by_three_times_the_models_own_rounding(times, is_right):
    def lossy(x):
        return (x + 16) - 16

    x = torch.linspace(-2, 2, 1000).bfloat16()
    own_error = float((x - lossy(x)).float().norm() / lossy(x).float().norm())
    found = applied(lossy, x, "bf16", times * own_error)
    assert (bool(found.time_us), "the outputs are off by" in found.reason) == (
        is_right,
        not is_right,
    )


@pytest.mark.parametrize(("times", "is_right"), [(2.8, True), (3.2, False)])
def test_an_exact_model_leaves_three_times_the_rounding_of_its_dtype(times, is_right):
    found = applied(lambda x: x * 2, torch.linspace(-2, 2, 1000), "fp32", times * FP32_ROUNDING)
    assert (bool(found.time_us), "the outputs are off by" in found.reason) == (
        is_right,
        not is_right,
    )
