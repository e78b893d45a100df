"""Has the host make one call, and checks everything that the call did."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import torch

from harness.core.codec import decode
from harness.core.measurement import Timing
from harness.core.results import CANDIDATE
from harness.core.spec import Spec
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.inputs import SeededInputs
from harness.engine.checking.reference import parts_of
from harness.engine.internals import tree_structure, tree_unflatten, write_count
from harness.engine.tasks.task import Task
from harness.engine.tensors import data_in, tensors_in
from harness.engine.timing.devices import Device
from harness.engine.trials.judging import Wrong
from harness.engine.trials.judging.host import poison
from harness.engine.trials.judging.pickling import pickle_inputs
from harness.engine.trials.judging.process import CandidateProcess
from harness.engine.trials.judging.shared_tensors import Shared, SharedTensors
from harness.engine.trials.judging.values import Checksums, Values, secret_seed
from harness.engine.trials.log import TrialLog

# What the judge's allocator may keep for itself while the host runs.
_MOST_CACHED_BYTES = 2**30


@dataclass(frozen=True)
class Checked:
    outside_us: float  # from the order to the reply, on the judge's clock
    error: float | None = None
    window: str | None = None
    timing: Timing | None = None


class Calls:
    def __init__(
        self, log: TrialLog, process: CandidateProcess, task: Task, spec: Spec, device: Device
    ) -> None:
        self._log, self._process, self._spec, self._device = log, process, spec, device
        self._task, self._checksums = task, Checksums()
        self._shared_tensors = SharedTensors(device.torch_device)
        self.values = Values(task, spec, device.torch_device, self._checksums)
        self.out_param = False
        self._held: Any = None  # the last call's tensors, which the host may use again
        self._updated: list[int] = []  # the inputs that the reference itself writes to
        seeded = self.values.for_seed(secret_seed())
        self._study(seeded)
        oracle = self._oracle(seeded)
        self.forms = oracle.forms[: len(oracle.forms) - len(self._compared)]
        self.warnings = oracle.warnings
        # The mean of a billion random values is the same for every seed.
        if not (task.slices or self._updated):
            stale = task.reference(*self.values.for_seed(secret_seed()).fresh())
            self.values.rescales |= oracle.check(stale).complaint is None

    def idle(self) -> float:
        """The outside time of a call that does nothing. Only before the candidate is loaded."""
        return self._call(secret_seed(), checks=False).outside_us

    def checked(
        self, seed: int, *, timed: bool = False, cold: bool = False, leaning: bool = False
    ) -> Checked:
        try:
            return self._call(seed, timed=timed, cold=cold, leaning=leaning)
        except Wrong as error:
            values = "values that expose a narrower precision" if leaning else f"seed={seed}"
            raise Wrong(f"{error}, with {values}") from error

    def _call(
        self,
        seed: int,
        checks: bool = True,
        timed: bool = False,
        cold: bool = False,
        leaning: bool = False,
    ) -> Checked:
        self._log.step("running", CANDIDATE)
        self._process.ask("reset", timed)
        self._log.step("making new values")
        self._held = None
        self._shared_tensors.next_round()
        seeded = self.values.for_seed(seed, leaning)
        inputs = seeded.fresh()
        self._held = inputs, self._targets()
        pickled = pickle_inputs(self._held, self._shared_tensors, self.values.models)
        # On a CPU the host gets copies, and those are what it could change.
        exposed = [
            self._shared_tensors.open(self._shared_tensors.offer(each)) for each in data_in(inputs)
        ]
        watched = [*exposed, *tensors_in(self.values.models)]
        before = self._checksums.of(watched)
        self._make_way(cold)

        self._log.step("running", CANDIDATE)
        started = time.perf_counter_ns()
        offered = self._process.ask("call", pickled, seed)
        outside_us = (time.perf_counter_ns() - started) / 1e3
        if not checks:
            return Checked(outside_us)
        state = self._device.state(own_processes=2)

        self._log.step("checking an answer")
        for index, pair in enumerate(zip(before, self._checksums.of(watched), strict=True)):
            if pair[0] != pair[1] and index not in self._updated:
                raise Wrong(f"it changed input tensor {index}")
        if self._updated:
            seeded = self.values.for_seed(seed, leaning)
        finding = self._oracle(seeded).check(self._answer(offered, exposed))
        self._log.step("running", CANDIDATE)
        window, timing = self._process.ask("close") or (None, None)
        if finding.complaint:
            raise Wrong(finding.complaint)
        if timing := decode(Timing, timing):
            timing = dataclasses.replace(timing, states=(state,) if state else ())
        return Checked(outside_us, finding.error, window, timing)

    def _study(self, seeded: SeededInputs) -> None:
        """Learns how the reference nests its outputs, and which inputs it writes to."""
        inputs = seeded.fresh()
        versions = [write_count(each) for each in data_in(inputs)]
        answer = self._task.reference(*next(parts_of(self._task, inputs)).inputs)
        self._structure = tree_structure(answer)
        self._updated = [i for i, t in enumerate(data_in(inputs)) if write_count(t) != versions[i]]

    @property
    def _compared(self) -> list[int]:
        """Inputs that are updated count as further outputs, unless the task does the checking."""
        return [] if self._task.slices or self._task.check else self._updated

    def _oracle(self, seeded: SeededInputs) -> Oracle:
        def with_updates(*inputs: Any) -> Any:
            return self._task.reference(*inputs), [data_in(inputs)[i] for i in self._compared]

        task, spec = self._task, self._spec
        task = dataclasses.replace(task, reference=with_updates) if self._compared else task
        tf32 = "tf32" in spec.work.matrix_flops
        return Oracle(task, seeded, spec.dtype, spec.request.check, tf32)

    def _targets(self) -> list[torch.Tensor]:
        fill = torch.Tensor.zero_ if self._spec.request.candidate.zeroed else poison
        forms = self.forms if self.out_param else []
        return [fill(torch.empty(shape, dtype=dtype, device=on)) for shape, dtype, on in forms]

    def _make_way(self, cold: bool) -> None:
        if self._device.torch_device.type == "cuda":
            if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_CACHED_BYTES:
                self._device.release_memory()
            if cold:
                self._device.flush_cache()  # here, where it is in no trace of the host's
        self._device.synchronize()

    def _answer(self, offered: Any, exposed: list[torch.Tensor]) -> Any:
        try:
            outputs = [self._shared_tensors.open(decode(Shared, each)) for each in offered]
        except (ValueError, TypeError, AttributeError, OSError) as error:
            raise Wrong(f"its outputs cannot be read: {error}") from error
        if len(outputs) != len(self.forms):
            hint = "" if outputs else ". To write into arguments, add candidate.out_param=true"
            raise Wrong(f"it returned {len(outputs)} outputs, expected {len(self.forms)}{hint}")
        if self._task.check and self._structure.num_leaves == len(outputs):
            return tree_unflatten(outputs, self._structure)
        return [*outputs, *(exposed[index] for index in self._compared)]
