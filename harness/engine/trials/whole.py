"""Checks and times a model as a whole: eager, compiled, or with other kernels in its regions."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from harness.core.events import Activity, ModelTimed, Sink
from harness.core.regions import ModelTime
from harness.core.request import TimerSettings
from harness.core.spec import Spec
from harness.engine.checking.bounds import rounding_error
from harness.engine.checking.reference import outputs_in, widened
from harness.engine.kernels.compiling import CompileWatch, compiled
from harness.engine.tensors import Inputs, models_in, tensors_in, torch_dtype
from harness.engine.timing.devices import Device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import TimedCall, create_timer
from harness.system.errors import explain

BRIEF_TIMING = TimerSettings(min_samples=1, max_s=0.01)
_LEAST_CALLS, _MOST_CALLS = 5, 30
_OVER_OWN_ERROR = 3
# Outputs that differ by more than this, in relative L2, are not the same whatever the rounding.
_FAR = 0.25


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
        for name, call in calls.items():
            times_us[name].append(device.elapsed_us(call))
    busy_us = {name: _busy_us(call, device) for name, call in calls.items()}
    is_shared = any(state.shared for state in (before, device.state()) if state)
    return [
        ModelTime(name, statistics.median(times_us[name]), busy_us[name], is_shared=is_shared)
        for name in calls
    ]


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
    answer = functools.partial(_answer, inputs=inputs, seed=spec.request.seed)
    try:
        expected = answer(reference)
        is_random = _distance(_answer(reference, inputs, spec.request.seed + 1), expected) > 0
        function = compiled("whole_model", reference).call
        with CompileWatch(lambda _: None, spec.request.env.inductor).watching():
            error = _distance(answer(function), expected)
        del expected
        if error > _FAR and not is_random:
            result = ModelTime("compiled", reason=f"its outputs are off by {error:.2g}")
        else:
            call = functools.partial(function, *inputs)
            [result] = time_whole({"compiled": call}, device, spec.request.timer)
    except Exception as failure:
        result = ModelTime("compiled", reason=explain(failure, 300).partition("\n")[0])
    send(ModelTimed(result))


def time_applied(
    reference: Callable[..., Any],
    inputs: Inputs,
    package: ModuleType,
    spec: Spec,
    device: Device,
    send: Sink,
) -> None:
    """Checks and times the model with the package's kernels in it, and then as a CUDA graph.

    The bound follows how far the outputs move when each region is computed more exactly.
    """
    answer = functools.partial(_answer, inputs=inputs, seed=spec.request.seed)
    model = next(iter(models_in(inputs)), None)

    def whole(run: Callable[..., Any]) -> Callable[..., Any]:
        return run if model is None else lambda _, *rest: run(*rest)

    send(Activity("checking the model"))
    expected = answer(reference)
    plain = {name: package.kernel(name, "eager") for name in package.KERNELS}
    exact = {name: e if name in package.RANDOM else _more_exact(e) for name, e in plain.items()}
    own_error = _distance(answer(whole(package.bind(model, exact))), expected)
    if own_error > _FAR:
        reason = f"rounding alone moves the outputs by {own_error:.2g}, so they cannot be checked"
        send(ModelTimed(ModelTime("applied", reason=reason)))
        return
    bound = _OVER_OWN_ERROR * max(own_error, rounding_error(torch_dtype(spec.dtype), False))
    kernels = {}
    for name in package.KERNELS:
        send(Activity(f"building {name}"))
        kernels[name] = package.kernel(name, package.KERNELS[name])
    calls: dict[str, TimedCall] = {"eager": functools.partial(reference, *inputs)}
    errors: dict[str, float] = {}

    def join(name: str, function: Callable[..., Any]) -> None:
        """Checks the function and, if it is right, times it in turns with those before it.

        Their times are sent again.
        """
        error = errors[name] = _distance(answer(function), expected)
        if error > min(bound, _FAR):
            off = f"the outputs are off by {error:.2g} (relative L2), and the bound is {bound:.2g}"
            send(ModelTimed(ModelTime(name, reason=off)))
            return
        send(Activity("timing the model"))
        calls[name] = functools.partial(function, *inputs)
        for each in time_whole(calls, device, spec.request.timer):
            send(ModelTimed(dataclasses.replace(each, error=errors.get(each.name))))

    join("applied", whole(package.bind(model, kernels)))
    if "applied" not in calls or device.torch_device.type != "cuda":
        return
    send(Activity("capturing the model as a CUDA graph"))
    try:
        function = whole(package.bind(model, kernels, graph=True))
        function(*inputs)  # the capture draws random numbers of its own
        join("graphed", function)
    except Exception as failure:
        send(ModelTimed(ModelTime("graphed", reason=explain(failure, 300).partition("\n")[0])))


def _more_exact(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the region computed on wider inputs, and rounded once at its end.

    One that cannot take wider inputs stays as it is. Not every operator says so: cuDNN's attention
    reads fp32 as halves.
    """

    def call(*inputs: Any) -> Any:
        exact = None
        with contextlib.suppress(RuntimeError):
            exact = outputs_in(plain(*(each.clone() for each in widened(inputs))))
        outputs = outputs_in(plain(*inputs))
        if exact is None:
            return outputs
        pairs = zip(exact, outputs, strict=True)
        exact = [a.to(b.dtype) if b.is_floating_point() else b for a, b in pairs]
        return exact if _distance(exact, outputs) <= _FAR else outputs

    return call


def _answer(function: Callable[..., Any], inputs: Inputs, seed: int) -> list[torch.Tensor]:
    """Calls the function with this seed, and returns copies of its outputs.

    It leaves the inputs and a model's buffers as they were, apart from the weights.
    """
    weights = {id(each) for model in models_in(inputs) for each in model.parameters()}
    kept = [(each, each.clone()) for each in tensors_in(inputs) if id(each) not in weights]
    torch.manual_seed(seed)
    outputs = [each.detach().clone() for each in outputs_in(function(*inputs))]
    for tensor, before in kept:
        if not torch.equal(tensor, before):
            tensor.copy_(before)
    return outputs


def _distance(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Returns the largest relative L2 error of an output.

    An output that is tiny beside the rest is mostly rounding, so it is measured against them.
    """
    if [each.shape for each in outputs] != [each.shape for each in expected]:
        return math.inf
    pairs = [(got, want) for got, want in zip(outputs, expected, strict=True) if want.numel()]
    sizes = [_rms(want.float().nan_to_num(0, 0, 0)) for _, want in pairs]
    least = 0.1 * statistics.median(sizes) or 1e-30
    errors = [
        _rms(torch.where(got == want, 0, got.float() - want.float())) / max(size, least)
        for (got, want), size in zip(pairs, sizes, strict=True)
    ]
    return max(each if math.isfinite(each) else math.inf for each in errors)


def _rms(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(tensor.numel())
