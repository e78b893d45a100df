"""Runs in the candidate's process. Each public method is an order that the judge can give."""

import contextlib
import functools
import gc
import math
import time
from pathlib import Path
from typing import Any

import torch

from harness.core.measurement import Timing
from harness.core.spec import Spec
from harness.engine.checking.reference import OutputForm, outputs_in
from harness.engine.kernels.candidates._building import LoadedKernel, build
from harness.engine.tasks.footprint import Footprint
from harness.engine.tasks.loading import tasks_of
from harness.engine.tensors import Inputs, models_in, tensors_in
from harness.engine.timing.devices import open_device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import create_timer
from harness.engine.trials.judging import Wrong
from harness.engine.trials.judging.pickling import unpickle_inputs
from harness.engine.trials.judging.shared_tensors import Shared, SharedTensors
from harness.engine.trials.judging.tampering import PatchDetector
from harness.engine.trials.judging.windows import Window, create_window
from harness.engine.trials.settings import applied


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Fills the tensor with a value that is hardly ever right, and returns it."""
    with torch.inference_mode():
        tensor.fill_(math.nan if tensor.is_floating_point() or tensor.is_complex() else 117)
    return tensor


class CandidateSide:
    def __init__(self, spec: Spec, cache: Path, kind: str) -> None:
        self._spec, self._cache, self._device = spec, cache, open_device(kind)
        self._shared_tensors = SharedTensors(self._device.torch_device)
        self._outputs: list[torch.Tensor] = []
        self._window: Window | None = None
        self._for_life = contextlib.ExitStack()

    def prepare(self, forms: list[OutputForm], has_models: bool) -> tuple[str, bool]:
        """Loads the task and makes the timer. Returns the timer's name, and whether it is bare.

        Until `load`, the kernel does nothing.
        """
        spec, request, footprint = self._spec, self._spec.request, Footprint()
        self._task = tasks_of(spec.sources, request.task, self._cache)[spec.listed_shape]
        device = self._device.torch_device
        self._for_life.enter_context(applied(request, device))
        made = self._task.inputs(spec.shape, spec.dtype, device, request.seed) if has_models else ()
        self._models = models_in(made)
        footprint.erase()  # the task and the candidate may each have their own `helpers`
        idle = [torch.empty(shape, dtype=dtype, device=on) for shape, dtype, on in forms]
        self._kernel = LoadedKernel(lambda *inputs: idle)
        # Tracing slows later launches, so a timer that is not the trace is read before it.
        traces = request.timer.name == "trace"
        self._timer = create_timer(request.timer.name, self._device, request.timer)
        self._unopened = self._new_window() if traces else None
        return self._timer.name, self._timer.bare

    def load(self) -> bool:
        """Builds the candidate, and returns whether it takes output arguments."""
        self._outputs, self._kernel = [], LoadedKernel(print)
        self._call = self._kernel.function
        self._device.release_memory()
        gc.freeze()  # a full collection within a call would take a tenth of a second
        self._patches = PatchDetector()
        original = next(iter(self._models), None)
        device = self._device.torch_device
        self._kernel = build(self._spec, self._task, original, device, self._cache)
        self._patches.check()
        return self._kernel.out_param

    def give_weights(self) -> bool:
        """Builds the candidate's model again with the task's weights. Returns whether it could.

        This is for a model that was wrong with the weights that it made itself.
        """
        if not self._kernel.with_task_weights:
            return False
        self._kernel = self._kernel.with_task_weights()
        self._patches.check()
        return True

    def reset(self, timed: bool) -> None:
        """Poisons the last outputs and opens a timed call's window, before the next values exist.

        A kernel that reuses its output must then write it again.
        """
        weights = tensors_in([self._models, self._kernel.model])
        kept = {each.untyped_storage().data_ptr() for each in weights}
        for output in self._outputs:
            lasts = output.untyped_storage().data_ptr() in kept
            if not (lasts or self._shared_tensors.is_borrowed(output)):
                poison(output)
        self._outputs = []
        self._device.synchronize()
        self._shared_tensors.next_round()
        if timed:
            self._window = self._unopened = self._unopened or self._new_window()
            self._window.open()

    def call(self, pickled: bytes, seed: int) -> list[Shared]:
        inputs: Inputs
        inputs, targets = unpickle_inputs(pickled, self._shared_tensors, self._models)
        kernel = self._kernel
        self._call = functools.partial(kernel.function, *kernel.arguments(inputs), *targets)
        torch.manual_seed(seed)  # as the reference is seeded
        answer = self._window.time(self._call) if self._window else self._call()
        self._device.synchronize()
        self._outputs = targets if kernel.out_param else _plain(outputs_in(answer))
        return [self._offer(index) for index in range(len(self._outputs))]

    def close(self) -> tuple[str, Timing | None] | None:
        """Closes the window once the answer has been checked, and returns its name and its time."""
        window, self._window = self._window, None
        self._patches.check()
        return (window.name, window.close()) if window else None

    def repeat(self, calls: int, limit_s: float) -> None:
        """Makes the last call again and again."""
        self._outputs, started = [], time.monotonic()
        while calls and time.monotonic() - started < limit_s:
            self._call()
            self._device.synchronize()
            calls -= 1

    def read_timer(self) -> Timing:
        """Times the last call, on values that stay the same, as an incumbent is timed."""
        self._outputs, spec = [], self._spec
        is_matmul, settings = bool(spec.reference_work.matrix_flops), spec.request.timer
        timings = sample(
            {"": self._call}, self._timer, self._device, settings, matrix_work=is_matmul
        )
        self._patches.check()
        return timings[""]

    def _new_window(self) -> Window:
        return create_window(self._device, cold=not self._timer.bare)

    def _offer(self, index: int) -> Shared:
        try:
            return self._shared_tensors.offer(self._outputs[index])
        except RuntimeError:  # it comes from an allocator whose memory cannot be shared
            self._outputs[index] = self._outputs[index].clone()
            self._device.synchronize()
            return self._shared_tensors.offer(self._outputs[index])


def _plain(outputs: list[Any]) -> list[torch.Tensor]:
    for index, output in enumerate(outputs):
        if type(output) not in (torch.Tensor, torch.nn.Parameter):
            kind = type(output).__name__
            raise Wrong(
                f"output {index} is a {kind}, which could put off its work until it is read"
            )
        if output.layout != torch.strided or output.is_meta or output.is_neg() or output.is_conj():
            raise Wrong(f"output {index} does not hold its values as a dense tensor does")
    return outputs
