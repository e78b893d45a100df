"""Checks and times a model as a whole: eager or compiled."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from harness.core.events import Activity, ModelTimed, Sink
from harness.core.regions import ModelTime
from harness.core.request import TimerSettings
from harness.core.spec import Spec
from harness.core.statistics import median_interval
from harness.engine.checking.reference import outputs_in
from harness.engine.internals import tree_map
from harness.engine.kernels.compiling import CompileWatch, compiled
from harness.engine.tensors import Inputs, models_in, tensors_in
from harness.engine.timing.devices import Device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import TimedCall, create_timer
from harness.system.errors import explain

BRIEF_TIMING = TimerSettings(min_samples=1, max_s=0.01)
_LEAST_CALLS, _MOST_CALLS = 10, 30
# Outputs that differ by more than this, in relative L2, are not the same whatever the rounding.
FAR = 0.25


def time_whole(
    calls: dict[str, TimedCall], device: Device, settings: TimerSettings
) -> list[ModelTime]:
    """Times the calls in turns and in a loop, as a model runs.

    The host's share of the time counts, and no cache is flushed.
    """
    times_us: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        device.elapsed_us(call)
    before, end = device.state(), time.monotonic() + settings.max_s
    for turn in range(_MOST_CALLS):
        if turn >= _LEAST_CALLS and time.monotonic() > end:
            break
        names = list(calls)
        first = turn % len(names)  # so that none always comes first
        for name in (*names[first:], *names[:first]):
            times_us[name].append(device.elapsed_us(calls[name]))
    busy_us = {name: _busy_us(call, device) for name, call in calls.items()}
    is_shared = any(state.shared for state in (before, device.state()) if state)
    times = []
    for name, each in times_us.items():
        low_us, high_us = median_interval(each)
        timed = ModelTime(name, statistics.median(each), busy_us[name], is_shared=is_shared)
        times.append(dataclasses.replace(timed, low_us=low_us, high_us=high_us))
    return times


def _busy_us(call: TimedCall, device: Device) -> float | None:
    if device.torch_device.type != "cuda":
        return None
    timer = create_timer("trace", device, BRIEF_TIMING)
    busy_us = sample({"": call}, timer, device, BRIEF_TIMING, matrix_work=False)[""].busy_us
    return statistics.median(busy_us) if busy_us else None


def time_compiled(
    reference: Callable[..., Any], inputs: Inputs, spec: Spec, device: Device, send: Sink
) -> None:
    send(Activity("compiling the whole model", "compiled"))
    answer = functools.partial(answer_of, inputs=inputs, seed=spec.request.seed)
    try:
        expected = answer(reference)
        is_random = draws(reference, inputs)
        function = compiled("whole_model", reference).call
        with CompileWatch(lambda _: None, spec.request.env.inductor).watching():
            error = distance(answer(function), expected)
        del expected
        if error > FAR and not is_random:
            result = ModelTime("compiled", reason=f"its outputs are off by {error:.2g}")
        else:
            call = functools.partial(function, *inputs)
            [result] = time_whole({"compiled": call}, device, spec.request.timer)
    except Exception as failure:
        result = ModelTime("compiled", reason=explain(failure, 300).partition("\n")[0])
    send(ModelTimed(result))


def draws(function: Callable[..., Any], inputs: Inputs) -> bool:
    """Returns whether a call takes numbers from torch's generators."""
    gpus = {each.device for each in tensors_in(inputs) if each.is_cuda}

    def states() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    torch.manual_seed(0)
    before = states()
    answer_of(function, inputs, 0)
    return not all(map(torch.equal, before, states()))


def answer_of(function: Callable[..., Any], inputs: Inputs, seed: int) -> list[torch.Tensor]:
    """Calls the function with this seed, and returns copies of its outputs.

    It leaves the inputs and a model's buffers as they were, apart from the weights.
    """
    weights = {id(each) for model in models_in(inputs) for each in model.parameters()}
    kept = [(each, each.clone()) for each in tensors_in(inputs) if id(each) not in weights]
    torch.manual_seed(seed)
    outputs = [each.detach().clone() for each in outputs_in(_opened(function(*inputs)))]
    for tensor, before in kept:
        if not torch.equal(tensor, before):
            tensor.copy_(before)
    return outputs


def _opened(answer: Any) -> Any:
    """Returns the answer with each dataclass as a dict."""

    def fields(leaf: Any) -> Any:
        return _opened(vars(leaf)) if dataclasses.is_dataclass(leaf) else leaf

    return tree_map(fields, answer)


def distance(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Returns the largest relative L2 error of an output.

    An output that is tiny beside the rest is mostly rounding, so it is measured against them.
    """
    if [each.shape for each in outputs] != [each.shape for each in expected]:
        return math.inf
    pairs = [(got, want) for got, want in zip(outputs, expected, strict=True) if want.numel()]
    if not pairs:
        return 0
    sizes = [_rms(want.float().nan_to_num(0, 0, 0)) for _, want in pairs]
    least = 0.1 * statistics.median(sizes) or 1e-30
    errors = [
        _rms(torch.where(got == want, 0, got.float() - want.float())) / max(size, least)
        for (got, want), size in zip(pairs, sizes, strict=True)
    ]
    return max(each if math.isfinite(each) else math.inf for each in errors)


def _rms(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(tensor.numel())
