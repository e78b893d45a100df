"""Counts, checks and times a function of the caller's, for `harness.bench`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch

from harness.core.events import Calibrated
from harness.core.jobs import Calibrate
from harness.core.measurement import Trial
from harness.core.request import Request, split_function, split_module
from harness.core.spec import Sources, Spec
from harness.engine.checking.correctness import Finding
from harness.engine.graph.counting import Count, count_version, version_of
from harness.engine.kernels.candidates import format_of, kernel_sources
from harness.engine.kernels.candidates._forms import defined_in_module, is_autograd
from harness.engine.kernels.implementation import Implementation
from harness.engine.live.device import made_current, opened
from harness.engine.live.keeping import Kept
from harness.engine.live.shapes import shape_of
from harness.engine.tasks.sizing import dtype_of
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, data_in, map_tensors
from harness.engine.tf32 import allowing_tf32
from harness.engine.timing.calibration import calibrate
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, Timer
from harness.engine.trials.bench import Bench
from harness.engine.trials.log import TrialLog
from harness.system.errors import BadInput
from harness.system.files import absolute

NAME = "bench"
Function = Callable[..., Any]


def function_at(reference: str, cache: Path) -> Function:
    """Loads the function that FILE[:NAME] or package.module:function names."""
    if parts := split_module(reference):
        defined = defined_in_module(*parts, kernel_sources("fn", reference), cache)
    else:
        file, name = split_function(reference)
        defined = format_of(file).load(format_of(file).gather(absolute(file)), name, cache, {})
    return cast(Function, defined)


class LiveFunction:
    """A function with its inputs, recorded once, on the device that its tensors are on."""

    def __init__(self, function: Function, inputs: Inputs, reference: Function | None) -> None:
        if is_autograd(function):
            function = function.apply
        self._function, self._inputs, self._reference = function, inputs, reference
        has_tf32 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus), (kept := self._kept()).restoring(), kept:
            self._version = version_of(reference or function, inputs, has_tf32)
            self._tensors = list(self._version.graph.tensors.values())  # with those of a closure
        on_gpus = {each.device for each in self._tensors if each.is_cuda}
        if len(on_gpus) > 1:
            raise BadInput("the function's tensors are on several GPUs, and it is timed on one.")
        self._where = next(iter(on_gpus), torch.device("cpu"))
        with made_current(self._where):
            self._device, self._timer, self.platform = opened(self._where)

    @functools.cached_property
    def count(self) -> Count:
        return count_version(self._version)

    def spec(self, request: Request) -> Spec:
        count = self.count
        if not (count.work.flops or count.work.bytes):
            raise BadInput(
                "no work of the function's was seen. Have it return its result, or give reference=."
            )
        shape = shape_of(data_in(self._inputs) or self._tensors)
        warnings = tuple(f"The work is an estimate: {doubt}." for doubt in count.doubts)
        facts = dtype_of(tuple(self._tensors)), shape, count.work, count.tensor_bytes
        return Spec(
            request,
            Sources("", {}),
            *facts,
            work_source="counted",
            warnings=warnings,
            patterns=count.patterns,
        )

    def calibrate(self, job: Calibrate) -> Calibrated:
        """Measures the ceilings here: a worker would take this process for a neighbour."""
        with self._keeping_random_state(), torch.no_grad(), allowing_tf32(None):
            calibrated = calibrate(self._device, job, lambda _: None)
            self._device.release_memory()
        return calibrated

    def trial(self, spec: Spec) -> Trial:
        """Checks the function against its reference, if it has one, and times it if it is right."""
        log = TrialLog(lambda _: None)
        with self._keeping_random_state(), self._kept().restoring():
            with torch.no_grad():
                given = self._reference, self._inputs, spec, self._device, self._timer
                bench = _LiveBench(log, *given)
                bench.check(Implementation(NAME, self._function, is_opaque=True))
            timings = bench.time([NAME])
            bench.inspect(timings)
        return Trial(log.trial.outcomes, self._timer.name if timings else None)

    def _kept(self) -> Kept:
        """Returns the state of the modules and optimisers. Other tensors are the function's own."""
        return Kept([self._function, self._reference], self._inputs, with_data=False)

    @contextlib.contextmanager
    def _keeping_random_state(self) -> Iterator[None]:
        """Leaves the caller's random numbers as they were."""
        devices = [self._where] if self._where.type == "cuda" else []
        with made_current(self._where), torch.random.fork_rng(devices):
            yield


class _LiveBench(Bench):
    """Checks on copies of the caller's tensors, times on the tensors themselves, and raises."""

    def __init__(
        self,
        log: TrialLog,
        reference: Function | None,
        inputs: Inputs,
        spec: Spec,
        device: Device,
        timer: Timer,
    ) -> None:
        self._has_reference, self._callers_inputs = reference is not None, inputs
        self._timer = timer
        task = Task({}, lambda **_: map_tensors(torch.clone, inputs), reference or _no_answer)
        super().__init__(log, task, spec, device)

    def _run_reference(self) -> None:
        if self._has_reference:
            super()._run_reference()

    def _build(self, implementation: Implementation) -> None:
        """Does nothing, since a function that the caller has built has no compile time."""

    def _finding(self, implementation: Implementation) -> Finding:
        """Checks the answer, and frees the copies and the right answer before the timing."""
        if not self._has_reference:
            return Finding(None)
        finding = super()._finding(implementation)
        del self._oracle
        self._inputs.discard()
        return finding

    def _call_to_time(self, implementation: Implementation) -> TimedCall:
        call = functools.partial(implementation.call, *self._callers_inputs)
        call()  # it may compile
        return call

    @contextlib.contextmanager
    def isolated(self, doing: str, name: str, is_attempt: bool = False) -> Iterator[None]:
        """Lets an error reach the caller, with its traceback."""
        yield


def _no_answer(*_: Any) -> None:
    """Stands for the reference of a function that is timed without a check."""
