"""Checks and times the forms in which a model could be shipped, beside those that it must beat."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from harness.analysis.shipping import next_form
from harness.core.events import Activity, ModelTimed, Sink
from harness.core.regions import EAGER, Form, ModelTime
from harness.core.spec import Spec
from harness.engine.checking.bounds import rounding_error
from harness.engine.checking.reference import widened
from harness.engine.kernels.compiling import compiled
from harness.engine.swapping.backend import Backend
from harness.engine.swapping.optimized import Optimized
from harness.engine.swapping.package import Kernels, Package
from harness.engine.tensors import Inputs, torch_dtype
from harness.engine.tf32 import matmul_uses_tf32
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall
from harness.engine.trials.whole import FAR, answer_of, distance, draws, time_whole
from harness.system.errors import BadInput, explain

_OVER_OWN_ERROR = 3
_LEAST_S = 3.0  # for timing, since a few percent decide what is shipped
_WARM_CALLS = 2  # a CUDA graph is recorded in the second call


class FormsTrial:
    """One model on one set of inputs. `backends` keeps that of each form of ours that was built."""

    def __init__(
        self,
        reference: Callable[..., Any],
        inputs: Inputs,
        spec: Spec,
        device: Device,
        send: Sink,
        renew: Callable[[Inputs], Inputs] = lambda inputs: inputs,
    ) -> None:
        """`renew` is given the inputs before each call, and returns those to call with."""
        self._plain, self._inputs, self._spec, self._renew = reference, inputs, spec, renew
        self._reference = self._renewing(reference)
        self._device, self._send = device, send
        self._answer = functools.partial(answer_of, inputs=inputs, seed=spec.request.seed)
        self._calls: dict[str, TimedCall] = {
            EAGER.name: functools.partial(self._reference, *inputs)
        }
        self.times = {EAGER.name: ModelTime(EAGER.name)}
        self.backends: dict[str, Backend] = {}

    def run(self, package: Package, kernels: Kernels) -> None:
        """Builds forms until it is clear which to ship, and times them in turns."""
        self._send(Activity("checking the model"))
        self._expected = self._answer(self._reference)
        if not self._expected:
            raise BadInput("the model returns no tensor, so nothing could be checked.")
        self._is_random = draws(self._reference, self._inputs)
        self._own_error = self._error_of_rounding()
        timer = self._spec.request.timer
        settings = dataclasses.replace(timer, max_s=max(timer.max_s, _LEAST_S))
        is_gpu = self._device.torch_device.type == "cuda"
        while form := next_form(self.times, kernels, is_gpu):
            self._send(Activity(f"compiling the model ({form.label})"))
            self._keep(self._tried(form, package, kernels if form.has_kernels else {}))
            self._send(Activity("timing the model"))
            for each in time_whole(self._calls, self._device, settings):
                error = self.times[each.name].error
                self._keep(dataclasses.replace(each, error=error))

    def _renewing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: function(*self._renew(inputs))

    def _keep(self, time: ModelTime) -> None:
        if backend := self.backends.get(time.name):
            time = dataclasses.replace(
                time,
                uses=tuple(e.use() for e in backend.tallies.values()),
                causal_masks=backend.causal_masks,
            )
        self.times[time.name] = time
        self._send(ModelTimed(time))

    def _tried(self, form: Form, package: Package, kernels: Kernels) -> ModelTime:
        """Builds and checks a form. One that is right joins those that are timed."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # its uses say the same
                function = self._renewing(self._built(form, package, kernels))
                for _ in range(_WARM_CALLS):
                    self._answer(function)
                error: float | None = distance(self._answer(function), self._expected)
        except Exception as failure:
            return ModelTime(form.name, reason=explain(failure, 300).partition("\n")[0])
        assert error is not None
        if self._is_random and not form.has_kernels:
            error = None  # Inductor draws other numbers
        elif (bound := self._bound(error)) is None:
            error = None
        elif error > bound:
            off = f"the outputs are off by {error:.2g} (relative L2), and the bound is {bound:.2g}"
            return ModelTime(form.name, reason=off)
        self._calls[form.name] = functools.partial(function, *self._inputs)
        return ModelTime(form.name, error=error)

    def _built(self, form: Form, package: Package, kernels: Kernels) -> Callable[..., Any]:
        if not form.is_ours:
            mode = "reduce-overhead" if form.is_graph else None
            return compiled(form.name, self._plain, mode).call
        self.backends[form.name] = package.backend(kernels, form.is_graph)
        return Optimized(self._plain, self.backends[form.name])

    def _error_of_rounding(self) -> float | None:
        """Returns how far the outputs move in a wider dtype, if the model runs in one."""
        with contextlib.suppress(Exception):  # it may name its dtypes, or not fit twice
            exact = answer_of(self._reference, widened(self._inputs), self._spec.request.seed)
            return distance(self._expected, exact)
        return None

    def _bound(self, error: float) -> float | None:
        """Returns how far right outputs may be off, or None if rounding alone moves them far."""
        if self._own_error is None:
            self._own_error = min(error, FAR)  # the first form is torch.compile's own
        if self._own_error > FAR:
            return None
        is_tf32 = self._device.torch_device.type == "cuda" and matmul_uses_tf32()
        least = rounding_error(torch_dtype(self._spec.dtype), is_tf32)
        return min(_OVER_OWN_ERROR * max(self._own_error, least), FAR)
