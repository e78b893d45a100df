"""A trial in the caller's process."""

import dataclasses

import pytest
import torch
from torch._inductor import config as inductor

from harness.core.codec import from_line, to_line
from harness.core.events import Activity, Event, OutcomeChanged, TimerChosen
from harness.engine.tasks.task import Task
from harness.engine.tf32 import allowing_tf32, convolution_uses_tf32, matmul_uses_tf32
from harness.engine.timing.devices import open_device
from harness.engine.trials.incumbents import time_incumbents
from tests.inline import H100, spec_for
from tests.kit import TINY

DOUBLING = Task({}, lambda **_: torch.randn(8), lambda x: x * 2, library=lambda x: x * 3)


def run(task, tmp_path, *words, send=None):
    spec = spec_for([*TINY, *words], tmp_path)
    return time_incumbents(task, spec, open_device("cpu"), H100, send or [].append)


def settings():
    switches = matmul_uses_tf32(), convolution_uses_tf32(), torch.is_grad_enabled()
    return *switches, inductor.max_fusion_size, torch.get_rng_state().tolist()


def test_it_returns_what_it_has_sent(tmp_path):
    events = []
    trial = run(DOUBLING, tmp_path, "incumbent=[eager,library]", send=events.append)
    assert [(each.name, each.status) for each in trial.outcomes] == [
        ("eager", "ok"),
        ("library", "wrong"),
    ]
    last = {each.outcome.name: each.outcome for each in events if isinstance(each, OutcomeChanged)}
    assert tuple(last.values()) == trial.outcomes
    assert TimerChosen("best_of") in events
    assert Activity("timing", "eager") in events
    assert [from_line(Event, to_line(each)) for each in events] == events


def test_an_event_of_an_unknown_kind_is_an_error():
    with pytest.raises(KeyError, match="Outcome"):
        from_line(Event, b'["Outcome", {}]')


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("fails", [False, True])
def test_its_settings_hold_within_it_and_no_longer(tmp_path, allowed, fails):
    seen = []

    def reference(x):
        seen.append(settings()[:4])
        if fails:
            raise KeyError("oops")
        return x * 2

    task, before = dataclasses.replace(DOUBLING, reference=reference), settings()
    words = f"task.allow_tf32={allowed}", "env.inductor.max_fusion_size=7"
    if fails:
        with pytest.raises(KeyError):
            run(task, tmp_path, *words)
    else:
        run(task, tmp_path, *words)
    assert set(seen) == {(allowed, allowed, False, 7)}
    assert settings() == before


def test_a_callers_own_precision_is_put_back(tmp_path):
    with allowing_tf32(None):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        run(DOUBLING, tmp_path, "task.allow_tf32=false")
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    with allowing_tf32(None):
        torch.set_float32_matmul_precision("medium")
        run(DOUBLING, tmp_path, "task.allow_tf32=false")
        assert torch.get_float32_matmul_precision() == "medium"
    assert torch.get_float32_matmul_precision() == "highest"
