"""Builds an implementation that has been timed already, and calls it for Nsight Compute."""

import contextlib
import functools
from pathlib import Path

import torch

from harness.core.request import Tolerance
from harness.core.results import CANDIDATE
from harness.core.spec import Spec
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.inputs import SeededInputs
from harness.engine.internals import keeping_saved_tensors
from harness.engine.kernels.candidates._building import build
from harness.engine.kernels.extra import extra_implementation
from harness.engine.tasks.footprint import Footprint
from harness.engine.tasks.loading import load_task
from harness.engine.tasks.task import Task
from harness.engine.tensors import models_in
from harness.engine.timing.devices import Device, open_device
from harness.engine.timing.timers import TimedCall
from harness.engine.trials.bench import Bench
from harness.engine.trials.loading import checked_incumbent
from harness.engine.trials.log import TrialLog
from harness.engine.trials.settings import applied


def call_for_counters(spec: Spec, name: str, cache: Path) -> None:
    """Makes the one call that lies between the profiler's start and its stop."""
    device, footprint = open_device("auto"), Footprint()
    with applied(spec.request, device.torch_device), contextlib.ExitStack() as stack:
        task = load_task(spec, cache, device.torch_device)
        if task.passes:
            stack.enter_context(keeping_saved_tensors())
        if name == CANDIDATE:
            call = _candidate_call(task, spec, device, cache, footprint)
        else:
            bench = Bench(TrialLog(lambda _: None), task, spec, device)
            if name in spec.request.incumbent.extra:
                footprint.erase()
                implementation = extra_implementation(name, spec, bench.problem(), cache)
            elif not (implementation := checked_incumbent(bench, name)):  # type: ignore[assignment]
                raise RuntimeError(f"{name} could not be built again")
            stack.enter_context(implementation.context())
            call = bench.bound(implementation)
        call()
        device.synchronize()
        with torch.cuda.profiler.profile():
            call()
            device.synchronize()


def _candidate_call(
    task: Task, spec: Spec, device: Device, cache: Path, footprint: Footprint
) -> TimedCall:
    inputs = SeededInputs(task, spec, device.torch_device).fresh()
    footprint.erase()
    kernel = build(spec, task, next(iter(models_in(inputs)), None), device.torch_device, cache)
    if task.backward and kernel.is_forward:
        return task.backward.after(kernel, inputs)
    targets = []
    if kernel.out_param:
        oracle = Oracle(
            task, SeededInputs(task, spec, device.torch_device), spec.dtype, Tolerance(), False
        )
        targets = [torch.zeros(shape, dtype=dtype, device=on) for shape, dtype, on in oracle.forms]
    return functools.partial(kernel.function, *kernel.arguments(inputs), *targets)
