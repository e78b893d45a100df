"""Runs in the candidate's process. Each public method is an order that the judge can give."""

import contextlib
import functools
import gc
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core.jobs import Surroundings
from harness.core.measurement import Timing
from harness.core.spec import Spec
from harness.engine.checking.poison import poison
from harness.engine.checking.reference import OutputForm, outputs_in
from harness.engine.inspecting.binaries import own_libraries
from harness.engine.inspecting.launches import Inspection, inspected
from harness.engine.internals import Missing, keeping_saved_tensors
from harness.engine.kernels.candidates._building import LoadedKernel, build
from harness.engine.tasks.footprint import Footprint
from harness.engine.tasks.loading import tasks_of
from harness.engine.tensors import Inputs, data_in, models_in, tensors_in
from harness.engine.timing.devices import Device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import create_timer
from harness.engine.trials.judging import Wrong
from harness.engine.trials.judging.guards import Guards
from harness.engine.trials.judging.hardships import Initial, train_weights
from harness.engine.trials.judging.pickling import unpickle_inputs
from harness.engine.trials.judging.shared_tensors import Shared, SharedTensors
from harness.engine.trials.judging.tampering import PatchDetector
from harness.engine.trials.judging.windows import Window, create_window
from harness.engine.trials.settings import applied


class CandidateSide:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._shared_tensors = SharedTensors(self._device.torch_device)
        self._outputs: list[torch.Tensor] = []
        self._window: Window | None = None
        self._backward: Callable[[], Any] | None = None
        self._for_life = contextlib.ExitStack()
        # Triton's interpreter would remark on each overflow that hard inputs cause.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"triton\.")

    def begin(self, spec: Spec, surroundings: Surroundings) -> None:
        """Takes on a job, which may have come after this process was forked."""
        self._spec, self._cache = spec, Path(surroundings.cache)
        os.chdir(surroundings.cwd)
        os.environ.update(surroundings.variables)

    def prepare(self, forms: list[OutputForm], has_models: bool, inputs: int) -> tuple[str, bool]:
        """Loads the task and makes the timer. Returns the timer's name, and whether it is bare.

        `inputs` counts those of the forward pass. Until `load`, the kernel does nothing.
        """
        spec, request, footprint = self._spec, self._spec.request, Footprint()
        self._task = tasks_of(spec.sources, request.task, self._cache)[spec.listed_shape]
        device = self._device.torch_device
        self._for_life.enter_context(applied(request, device))
        if self._task.passes:
            self._task.passes.count = inputs
            with contextlib.suppress(Missing):
                self._for_life.enter_context(keeping_saved_tensors())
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

    def load(self) -> tuple[bool, bool]:
        """Builds the candidate. Returns whether it has output arguments, and saved tensors."""
        self._outputs, self._kernel = [], LoadedKernel(print)
        self._call = self._kernel.function
        self._device.release_memory()
        gc.freeze()  # a full collection within a call would take a tenth of a second
        self._patches, self._libraries = PatchDetector(), own_libraries()
        original = next(iter(self._models), None)
        device = self._device.torch_device
        self._kernel = build(self._spec, self._task, original, device, self._cache)
        self._patches.check()
        return self._kernel.out_param, self._kernel.is_forward

    def give_weights(self) -> bool:
        """Builds the candidate's model again with the task's weights. Returns whether it could.

        This is for a model that was wrong with the weights that it made itself.
        """
        if not self._kernel.with_task_weights:
            return False
        self._kernel = self._kernel.with_task_weights()
        self._patches.check()
        return True

    def train_weights(self, kinds: set[Initial]) -> None:
        train_weights([*self._models, *filter(None, [self._kernel.model])], kinds)

    def reset(self) -> None:
        """Poisons the last outputs, before the next values exist.

        A kernel that reuses its output must then write it again.
        """
        for output in self._own(self._outputs):
            poison(output)
        self._outputs = []
        self._device.synchronize()
        self._shared_tensors.next_round()

    def open(self) -> None:
        """Opens a timed call's window, before the values that it is timed on exist."""
        self._window = self._unopened = self._unopened or self._new_window()
        self._window.open()

    def forward(self, pickled: bytes, seed: int) -> None:
        """Runs a kernel's forward pass. The next call is then of its backward pass alone."""
        assert self._task.backward
        inputs, _ = unpickle_inputs(pickled, self._shared_tensors, self._models)
        torch.manual_seed(seed)
        self._backward = self._task.backward.after(self._kernel, inputs)
        self._device.synchronize()

    def call(self, pickled: bytes, seed: int) -> list[Shared]:
        targets = self._bind(pickled, seed)
        answer = self._window.time(self._call) if self._window else self._call()
        return self._offered(answer, targets)

    def guarded_call(self, pickled: bytes, seed: int) -> list[Shared] | None:
        """Makes a call in poisoned memory with margins. Returns None if it cannot run in such."""
        guards = Guards()
        try:
            with guards.watching():
                targets = self._bind(pickled, seed, torch.clone)
                answer = self._call()
        except Exception:
            self._device.synchronize()
            return None
        offered = self._offered(answer, targets)
        if overrun := guards.overrun(self._outputs):
            raise Wrong(overrun)
        return offered

    def reuses_output(self) -> bool:
        """Says whether a call returns the memory that the last one's answer is still held in."""
        self._outputs = []
        first, second = (self._own(data_in(self._call())) for _ in range(2))
        self._device.synchronize()
        return not self._kernel.out_param and bool(_addresses(first) & _addresses(second))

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

    def inspect(self) -> Inspection:
        self._outputs = []
        return inspected(self._call, self._device, own_libraries(self._libraries))

    def _bind(
        self, pickled: bytes, seed: int, placed: Callable[[Any], Any] = lambda target: target
    ) -> list[torch.Tensor]:
        """Makes the next call ready, and returns its output arguments."""
        inputs: Inputs
        inputs, given = unpickle_inputs(pickled, self._shared_tensors, self._models)
        kernel, targets = self._kernel, list(map(placed, given))
        plain = functools.partial(kernel.function, *kernel.arguments(inputs), *targets)
        self._call, self._backward = self._backward or plain, None
        torch.manual_seed(seed)  # as the reference is seeded
        return targets

    def _offered(self, answer: Any, targets: list[torch.Tensor]) -> list[Shared]:
        self._device.synchronize()
        self._outputs = targets if self._kernel.out_param else _plain(outputs_in(answer))
        return [self._offer(index) for index in range(len(self._outputs))]

    def _own(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the outputs that are no view of an input or a weight."""
        weights = _addresses(tensors_in([self._models, self._kernel.model]))
        return [
            each
            for each in outputs
            if not (_addresses([each]) & weights or self._shared_tensors.is_borrowed(each))
        ]

    def _new_window(self) -> Window:
        return create_window(self._device, cold=not self._timer.bare)

    def _offer(self, index: int) -> Shared:
        try:
            return self._shared_tensors.offer(self._outputs[index])
        except RuntimeError:  # it comes from an allocator whose memory cannot be shared
            self._outputs[index] = self._outputs[index].clone()
            self._device.synchronize()
            return self._shared_tensors.offer(self._outputs[index])


def _addresses(tensors: list[torch.Tensor]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors if each.numel()}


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
