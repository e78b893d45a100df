"""What `harness.bench` does with the caller's tensors, settings and errors."""

import gc
import weakref

import pytest
import torch

import harness


def test_it_checks_on_a_copy_and_times_on_the_callers_tensor_with_gradients_on():
    x, calls = torch.randn(1000), []

    def double(given):
        calls.append((given is x, torch.is_grad_enabled()))
        return given * 2

    before = torch.get_rng_state()
    run = harness.bench(double, x, reference=lambda given: given + given)
    assert (calls[0], set(calls[1:])) == ((False, False), {(True, True)})
    assert (run.tags["bench.status"], "bench.compile_s" in run.metrics) == ("ok", False)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("good_calls", [0, 2], ids=["checking", "timing"])
def test_an_error_in_the_function_reaches_the_caller(good_calls):
    factors = [2] * good_calls
    with pytest.raises(IndexError, match="pop from empty list"):
        harness.bench(lambda x: x * factors.pop(), torch.randn(1000), reference=lambda x: x + x)


def test_the_copies_are_freed_before_the_timing_without_a_collection():
    x, copies, alive = torch.randn(1000), [], set()

    def double(given):
        if given is x:
            alive.update(each() is not None for each in copies)
        else:
            copies.append(weakref.ref(given))
        return given * 2

    gc.disable()
    try:
        harness.bench(double, x, reference=lambda given: given + given)
    finally:
        gc.enable()
    assert alive == {False}


def test_a_backward_pass_alone_counts_the_gradients_that_it_leaves():
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(2)))
    result, given = layers(torch.randn(8, 32)), torch.randn(8, 32)

    def backward():
        layers.zero_grad()
        result.backward(given, retain_graph=True)

    assert harness.bench(backward).metrics["flops"] == pytest.approx(3 * 2 * 8 * 32 * 32, rel=0.05)
