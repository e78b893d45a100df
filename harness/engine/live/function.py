"""Counts, checks and times a function of the caller's, for `harness.bench`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.core.events import Calibrated
from harness.core.jobs import Calibrate
from harness.core.measurement import Outcome, Trial
from harness.core.request import Request
from harness.core.spec import Sources, Spec
from harness.engine.checking.correctness import Finding, Oracle
from harness.engine.checking.inputs import SeededInputs
from harness.engine.graph.counting import count_graph
from harness.engine.graph.recording import record
from harness.engine.live.device import made_current, opened
from harness.engine.live.shapes import shape_of
from harness.engine.tasks.sizing import dtype_of
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, data_in, map_tensors
from harness.engine.tf32 import allowing_tf32
from harness.engine.timing.calibration import calibrate
from harness.engine.timing.sampling import sample
from harness.system.errors import BadInput

NAME = "bench"
Function = Callable[..., Any]


class InPlace:
    def __init__(self, function: Function, inputs: Inputs, reference: Function | None) -> None:
        self._function, self._inputs, self._reference = function, inputs, reference
        has_tf32 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
        self._graph = record(lambda: (reference or function)(*inputs), inputs, has_tf32)
        # These include the tensors of a closure.
        self._tensors = list(self._graph.tensors.values())
        on_gpus = {each.device for each in self._tensors if each.is_cuda}
        if len(on_gpus) > 1:
            raise BadInput("the function's tensors are on several GPUs, and it is timed on one.")
        self._where = next(iter(on_gpus), torch.device("cpu"))
        with made_current(self._where):
            self._device, self._timer, self.platform = opened(self._where)

    def spec(self, request: Request) -> Spec:
        count = count_graph(self._graph, tuple(self._tensors))
        if not (count.work.flops or count.work.bytes):
            raise BadInput(
                "no work of the function's was seen. Have it return its result, or give reference=."
            )
        shape = shape_of(data_in(self._inputs) or self._tensors)
        warnings = tuple(f"The work is an estimate: {doubt}." for doubt in count.doubts)
        found = dtype_of(tuple(self._tensors)), shape, count.work, count.tensor_bytes
        return Spec(request, Sources("", {}), *found, work_source="counted", warnings=warnings)

    def calibrate(self, job: Calibrate) -> Calibrated:
        """Here, since another process would take this one for a neighbour on the GPU."""
        with self._apart(), allowing_tf32(None):
            found = calibrate(self._device, job.bandwidth, job.precisions, lambda _: None)
            self._device.release_memory()
        return found

    def trial(self, spec: Spec) -> Trial:
        with self._apart():
            finding = self._finding(spec) if self._reference else Finding(None)
        if finding.complaint:
            return Trial((Outcome(NAME, finding.status, finding.complaint, finding.error),))
        with made_current(self._where):
            call = functools.partial(self._function, *self._inputs)
            call()  # it may compile
            settings, heats = spec.request.timer, bool(spec.work.matrix_flops)
            timing = sample({NAME: call}, self._timer, self._device, settings, matrix_work=heats)
        outcome = Outcome(NAME, "ok", error=finding.error, timing=timing[NAME])
        return Trial((outcome,), self._timer.name)

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Leaves the caller's random numbers as they were."""
        devices = [self._where] if self._where.type == "cuda" else []
        with made_current(self._where), torch.no_grad(), torch.random.fork_rng(devices):
            yield

    def _finding(self, spec: Spec) -> Finding:
        assert self._reference
        task = Task({}, lambda **_: map_tensors(torch.clone, self._inputs), self._reference)
        copies = SeededInputs(task, spec, self._device.torch_device)
        oracle = Oracle(
            task, copies, spec.dtype, spec.request.check, "tf32" in spec.work.matrix_flops
        )
        if oracle.blind_spot:
            return Finding(None, oracle.blind_spot, is_sure=False)
        return oracle.finding_for(lambda draw: self._function(*copies.fresh(draw)))
