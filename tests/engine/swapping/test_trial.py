"""The bound within which `apply` takes a model's outputs to be right."""

import dataclasses

import pytest
import torch

from harness.engine.swapping.trial import FormsTrial
from harness.engine.timing.devices import open_device
from tests.kit import spec_of

FP32_ROUNDING = 2e-5  # as docs/method.md has it


def verdict(model, x, dtype, error):
    """Returns the time of a form of the model whose outputs are off by this share."""

    class Trial(FormsTrial):
        def _built(self, form, package, kernels):
            return (lambda x: model(x).float() * (1 + error)) if form.has_kernels else model

    spec = dataclasses.replace(spec_of(), dtype=dtype)
    trial = Trial(model, (x,), spec, open_device("cpu"), lambda event: None)
    trial.run(None, {"region": "kernels/own.py"})
    return trial.times["kernels"]


@pytest.mark.parametrize(("times", "is_right"), [(2.8, True), (3.2, False)])
def test_outputs_may_be_off_by_three_times_the_models_own_rounding(times, is_right):
    def lossy(x):
        return (x + 16) - 16

    x = torch.linspace(-2, 2, 1000).bfloat16()
    own_error = float((x - lossy(x)).float().norm() / x.float().norm())
    found = verdict(lossy, x, "bf16", times * own_error)
    assert (bool(found.time_us), "are off by" in found.reason) == (is_right, not is_right)


@pytest.mark.parametrize(("times", "is_right"), [(2.8, True), (3.2, False)])
def test_an_exact_model_leaves_three_times_the_rounding_of_its_dtype(times, is_right):
    found = verdict(lambda x: x * 2, torch.linspace(-2, 2, 1000), "fp32", times * FP32_ROUNDING)
    assert (bool(found.time_us), "are off by" in found.reason) == (is_right, not is_right)


def test_outputs_that_rounding_alone_moves_far_are_not_called_right():
    found = verdict(lambda x: (x * 3001).sin(), torch.linspace(-2, 2, 1000).bfloat16(), "bf16", 0)
    assert (bool(found.time_us), found.error) == (True, None)
