"""What a judge and a candidate's process do before they know the kernel.

On a GPU, opening the device, starting the profiler and loading torch's kernels are most of a round.
"""

import contextlib
import dataclasses

import torch

from harness.core.spec import Spec
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.poison import poison
from harness.engine.tasks.task import Task
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import create_timer
from harness.engine.trials.judging.hardships import hardships_for
from harness.engine.trials.judging.values import Checksums, Values

_SIDE = 256


def rehearse_judging(spec: Spec, device: Device) -> None:
    """Checks the answers of a small task that has the dtype of `spec`. It runs no user's code."""

    def make_inputs(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.randn(_SIDE, _SIDE, dtype=dtype, device=device)

    def reference(x: torch.Tensor) -> torch.Tensor:
        return x @ x if spec.reference_work.matrix_flops else x * x

    task, small = Task({}, make_inputs, reference), dataclasses.replace(spec, shape={})
    with contextlib.suppress(RuntimeError):  # a round will say what is wrong, if it matters there
        if device.torch_device.type == "cuda":
            device.flush_cache()
        values = Values(task, small, device.torch_device, Checksums())
        changes = [each.change for each in hardships_for(values.for_seed(0).fresh())]
        for seeded in (values.for_seed(0), *(values.for_seed(0, each) for each in changes)):
            oracle = Oracle(task, seeded, spec.dtype, spec.request.check, tf32=False)
            oracle.check(reference(*seeded.fresh()))


def rehearse_running(spec: Spec, device: Device) -> None:
    """Opens the device for a candidate, and starts the profiler if `spec` is timed by it."""
    if device.torch_device.type != "cuda":
        return
    with contextlib.suppress(RuntimeError):
        poison(torch.empty(_SIDE, device=device.torch_device))
        if spec.request.timer.name == "trace":
            create_timer("trace", device, spec.request.timer)
