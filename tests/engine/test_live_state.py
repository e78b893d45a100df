"""Ranking a live step changes nothing of the caller's."""

import contextlib
import copy
import dataclasses
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import harness
from harness.core.events import ModelCut
from harness.core.request import Incumbents, TimerSettings, default_request
from harness.engine.live.model import LiveModel
from harness.system.errors import BadInput

REQUEST = dataclasses.replace(
    default_request(),
    incumbent=Incumbents("eager", ("eager",)),
    timer=TimerSettings(min_samples=1, max_s=0.001),
)


def test_the_callers_threads_are_as_they_were():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        harness.bench(lambda x: x.softmax(-1), torch.randn(8, 8))
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        self.calls += 1
        self.seen.append(random.random())
        return x - self.centre


LAYERS = [lambda: nn.Linear(8, 8), lambda: nn.BatchNorm1d(8), nn.Dropout, nn.GELU, Centred]
OPTIMISERS = [
    lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    lambda weights: torch.optim.AdamW(weights, foreach=True),
    lambda weights: torch.optim.Adam(weights, fused=True),
    lambda weights: None,
]


def surveyed(function, *inputs, timed=False, **kwargs):
    events = []
    LiveModel(function, inputs, kwargs).survey(REQUEST, False, timed, events.append)
    return next(each for each in events if isinstance(each, ModelCut))


def state_of(model, optimiser, schedule, x):
    tensors = [model.state_dict(), [e.grad for e in model.parameters()], x, torch.get_rng_state()]
    plain = [
        random.getstate(),
        [(e.training, vars(e).get("calls"), vars(e).get("seen")) for e in model],
    ]
    if optimiser:
        tensors.append(optimiser.state_dict()["state"])
        plain += [optimiser.state_dict()["param_groups"], schedule.state_dict()]
    return copy.deepcopy((tensors, plain))


@pytest.mark.slow
@settings(max_examples=15, deadline=None)
@given(
    layers=st.lists(st.sampled_from(LAYERS), max_size=3),
    make_optimiser=st.sampled_from(OPTIMISERS),
    earlier_steps=st.integers(0, 1),
    sets_to_none=st.booleans(),
    stop=st.sampled_from([None, ValueError, KeyboardInterrupt]),
    timed=st.booleans(),
)
def test_any_training_step_leaves_all_state_bit_for_bit(
    layers, make_optimiser, earlier_steps, sets_to_none, stop, timed
):
    model = nn.Sequential(nn.Linear(8, 8), *(make() for make in layers)).eval()
    optimiser, x, stops = make_optimiser(model.parameters()), torch.randn(4, 8), []
    schedule = optimiser and torch.optim.lr_scheduler.StepLR(optimiser, 1)

    def step(batch):
        model.train().zero_grad(sets_to_none)
        model(batch.mul_(1.01)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if optimiser:
            optimiser.step()
            schedule.step()
        else:
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
        for each in stops:
            raise each

    for _ in range(earlier_steps):
        step(x)
    before = state_of(model, optimiser, schedule, x)
    if stop:
        stops.append(stop)
        with pytest.raises((BadInput, KeyboardInterrupt)):
            surveyed(step, batch=x, timed=timed)
    else:
        modules = {each.region.modules for each in surveyed(step, batch=x, timed=timed).regions}
        assert any("(backward)" in each for each in modules)
    after = state_of(model, optimiser, schedule, x)
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1]


def test_a_function_that_closes_over_a_model_keeps_its_names_and_records_no_gradients():
    model, modes = nn.ModuleDict({"head": nn.Linear(8, 8)}), []

    def infer(x, *, scale):
        modes.append(torch.is_grad_enabled())
        return model["head"](x) * scale

    [found] = surveyed(infer, torch.randn(4, 8), scale=2.0).regions
    assert (found.region.modules, modes) == ("head", [False])


def test_a_cache_among_the_inputs_is_as_long_afterwards_as_before():
    class Cache:
        def __init__(self):
            self.keys = [torch.zeros(1, 8)]

    def decode(x, cache):
        cache.keys[0] = torch.cat([cache.keys[0], x])
        return cache.keys[0].sum()

    surveyed(decode, torch.randn(1, 8), cache := Cache(), timed=True)
    assert cache.keys[0].shape == (1, 8)


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt])
def test_bench_leaves_a_training_steps_state_as_it_was(stop):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), Centred())
    optimiser, x, calls = torch.optim.AdamW(model.parameters()), torch.randn(4, 8), []
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 1)

    @torch.enable_grad()
    def step():
        model(x).square().sum().backward()
        optimiser.step()
        calls.append(1)
        if stop and len(calls) > 4:
            raise stop

    before = state_of(model, optimiser, schedule, x)
    with pytest.raises(stop) if stop else contextlib.nullcontext():
        harness.bench(step)
    after = state_of(model, optimiser, schedule, x)
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert (after[1], len(calls) > 4) == (before[1], True)


def test_bench_lets_the_function_write_its_output_and_the_reference_nothing():
    x, out = torch.ones(64), torch.zeros(64)
    harness.bench(lambda x: torch.mul(x, 2, out=out), x, reference=lambda x: x.mul_(2))
    assert (x.unique().tolist(), out.unique().tolist()) == ([1], [2])
