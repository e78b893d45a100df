"""Has the candidate's process make one call, and checks everything that the call did."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.core.codec import decode
from harness.core.measurement import DeviceState, Timing
from harness.core.results import CANDIDATE
from harness.core.spec import Spec
from harness.engine.checking.correctness import Finding, Oracle
from harness.engine.checking.diagnosis import Diagnosis, diagnosis_of
from harness.engine.checking.draws import Evidence, secret_seed
from harness.engine.checking.inputs import SeededInputs, states_of
from harness.engine.checking.poison import poison
from harness.engine.checking.reference import outputs_in, parts_of
from harness.engine.checking.unread import unread_inputs
from harness.engine.internals import tree_structure, tree_unflatten
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, data_in, storage_as, tensors_in
from harness.engine.timing.devices import Device
from harness.engine.trials.judging import Unchecked, Wrong
from harness.engine.trials.judging.pickling import pickle_inputs
from harness.engine.trials.judging.process import CandidateProcess
from harness.engine.trials.judging.shared_tensors import Shared, SharedTensors
from harness.engine.trials.judging.values import Checksums, Values, bias_rounding
from harness.engine.trials.log import TrialLog

# What the judge's allocator may keep for itself while the candidate runs.
_MOST_CACHED_BYTES = 2**30


@dataclass(frozen=True)
class Checked:
    outside_us: float  # from the order to the reply, on the judge's clock
    error: float | None = None
    window: str | None = None
    timing: Timing | None = None


@dataclass(frozen=True)
class _MadeCall:
    outside_us: float
    state: DeviceState | None
    offered: Any  # its outputs, as the candidate's process gave them
    exposed: list[torch.Tensor]  # the inputs that it could reach


class Calls:
    def __init__(
        self, log: TrialLog, process: CandidateProcess, task: Task, spec: Spec, device: Device
    ) -> None:
        self._log, self._process, self._spec, self._device = log, process, spec, device
        self._task, self._checksums = task, Checksums()
        self._shared_tensors = SharedTensors(device.torch_device)
        self.values = Values(task, spec, device.torch_device, self._checksums)
        self.out_param = self.saves_tensors = False
        self.failure: tuple[SeededInputs, Diagnosis] | None = None  # of the last checked call
        self._held: Any = None  # the last call's tensors, which the candidate may use again
        self._updated: list[int] = []  # the inputs that the reference itself writes to
        seeded = self.values.for_seed(secret_seed())
        self._study(seeded)
        oracle = self.oracle(seeded)
        self.all_forms = oracle.forms
        self.forms = oracle.forms[: len(oracle.forms) - len(self._compared)]
        self.warnings, self.blind_spot = oracle.warnings, oracle.blind_spot
        self.is_random = oracle.is_random
        # For timed calls and for the others, once the candidate has drawn other numbers than torch.
        self._evidence: dict[bool, Evidence] = {}
        # The mean of a billion random values is the same for every seed.
        if not (task.slices or self._updated):
            stale = task.reference(*self.values.for_seed(secret_seed()).fresh(seeded.seed))
            self.values.rescales |= oracle.is_near(stale)

    def idle(self) -> float:
        """Returns the µs, on the judge's clock, of a call that does nothing.

        It can be used only before the candidate is loaded.
        """
        return self._call(self.values.for_seed(secret_seed())).outside_us

    def checked(
        self, seed: int, *, timed: bool = False, cold: bool = False, biased_rounding: bool = False
    ) -> Checked:
        try:
            changes = [bias_rounding] if biased_rounding else []
            return self._checked(self.values.for_seed(seed, *changes), timed, cold)
        except Wrong as error:
            values = (
                "values that expose a narrower precision" if biased_rounding else f"seed={seed}"
            )
            raise Wrong(f"{error}, with {values}") from error

    def answer_to(self, seeded: SeededInputs, is_guarded: bool = False) -> Any:
        """Returns the candidate's answer, unchecked. It lasts until the next call.

        A guarded call raises Wrong if it writes past an output, and gives None if it cannot run.
        """
        self.failure = None
        made = self._call(seeded, is_guarded=is_guarded)
        return None if made.offered is None and is_guarded else self._answer(made)

    def let_go(self) -> None:
        """Frees the last call's tensors, so that the next values take no memory beside them."""
        self._log.step("running", CANDIDATE)
        self._process.ask("reset")
        self._held = None
        self._shared_tensors.next_round()

    def _checked(self, seeded: SeededInputs, timed: bool, cold: bool) -> Checked:
        self.failure = None
        # Numbers that are drawn from the inputs' own seed are not independent of those.
        made = self._call(seeded, secret_seed() if self._evidence else None, timed, cold)
        self._log.step("checking an answer")
        answer, oracle = self._answer(made), self.oracle(seeded)
        if self._evidence:
            finding = self._as_a_draw(oracle, answer, self._evidence[timed])
        else:
            finding = oracle.check(answer)
        self._log.step("running", CANDIDATE)
        window, timing = self._process.ask("close") or (None, None)
        if finding.complaint and self.is_random and not self._evidence:
            finding = self._by_many_draws(oracle, answer, seeded)
            self._evidence = {False: Evidence(), True: Evidence()}
        if finding.complaint:
            if finding.is_sure and (found := diagnosis_of(oracle, answer)):
                self.failure = seeded, found
            raise (Wrong if finding.is_sure else Unchecked)(finding.complaint)
        if timing := decode(Timing, timing):
            timing = dataclasses.replace(timing, states=(made.state,) if made.state else ())
        return Checked(made.outside_us, finding.error, window, timing)

    def _by_many_draws(self, oracle: Oracle, answer: Any, seeded: SeededInputs) -> Finding:
        def draw(seed: int) -> list[torch.Tensor]:
            outputs = outputs_in(self._answer(self._call(seeded, draw=seed)))
            if complaint := oracle.wrong_form(outputs):
                raise Wrong(complaint)
            return outputs

        self._log.step("drawing from the reference")
        draws = oracle.draws(is_thorough=True)
        steady = oracle.check(answer, ignored=draws.random)
        return Finding(None, steady.complaint or draws.complaint(draw))

    def _as_a_draw(self, oracle: Oracle, answer: Any, evidence: Evidence) -> Finding:
        draws = oracle.draws(is_thorough=False)
        steady = oracle.check(answer, ignored=draws.random)
        return Finding(None, steady.complaint or evidence.complaint(draws.surprises(answer)))

    def _call(
        self,
        seeded: SeededInputs,
        draw: int | None = None,
        timed: bool = False,
        cold: bool = False,
        is_guarded: bool = False,
    ) -> _MadeCall:
        draw = seeded.seed if draw is None else draw
        self.let_go()
        if timed and not self.saves_tensors:
            self._process.ask("open")
        self._log.step("making new values")
        inputs = seeded.fresh()
        self._held = inputs, self._targets()
        pickled = pickle_inputs(self._held, self._shared_tensors, self.values.models)
        # On a CPU the candidate gets copies, and those are what it could change.
        exposed = [
            self._shared_tensors.open(self._shared_tensors.offer(each)) for each in data_in(inputs)
        ]
        watched = [*exposed, *tensors_in(self.values.models)]
        before = self._checksums.of(watched)
        if self.saves_tensors:
            with self._gradients_hidden(inputs):
                self._log.step("running", CANDIDATE)
                self._process.ask("forward", pickled, draw)
                if timed:
                    self._process.ask("open")
        self._make_way(timed, cold)

        self._log.step("running", CANDIDATE)
        started = time.perf_counter_ns()
        offered = self._process.ask("guarded_call" if is_guarded else "call", pickled, draw)
        outside_us = (time.perf_counter_ns() - started) / 1e3
        state = self._device.state(own_processes=2)
        for index, pair in enumerate(zip(before, self._checksums.of(watched), strict=True)):
            if pair[0] != pair[1] and index not in self._updated:
                if index not in self._unread:
                    raise Wrong(f"it changed input tensor {index}")
                seeded.discard()
        if self._updated:
            seeded.discard()
        return _MadeCall(outside_us, state, offered, exposed)

    @contextlib.contextmanager
    def _gradients_hidden(self, inputs: Inputs) -> Iterator[None]:
        """Keeps the outputs' gradients from a forward pass, which could do the timed work ahead."""
        assert self._task.backward
        given = inputs[len(self._task.backward.forward_inputs(inputs)) :]
        shared = (self._shared_tensors.open(self._shared_tensors.offer(each)) for each in given)
        memories = [storage_as(each, torch.uint8) for each in shared]
        kept = [each.to("cpu", copy=True) for each in memories]
        for memory in memories:
            memory.zero_()
        self._device.synchronize()
        yield
        for memory, values in zip(memories, kept, strict=True):
            memory.copy_(values)

    @functools.cached_property
    def _unread(self) -> set[int]:
        """Returns the positions of the inputs that are only room to work in."""
        return unread_inputs(self._task, self.values.for_seed(secret_seed()).fresh())

    def _study(self, seeded: SeededInputs) -> None:
        """Learns how the reference nests its outputs, and which inputs it writes to."""
        inputs = seeded.fresh()
        before = states_of(data_in(inputs))
        answer = self._task.reference(*next(parts_of(self._task, inputs)).inputs)
        self._structure = tree_structure(answer)
        self._updated = [i for i, now in enumerate(states_of(data_in(inputs))) if now != before[i]]

    @property
    def _compared(self) -> list[int]:
        """Returns the positions of the updated inputs that are checked as further outputs.

        There are none if the task has slices or its own check.
        """
        return [] if self._task.slices or self._task.check else self._updated

    def oracle(self, seeded: SeededInputs) -> Oracle:
        def with_updates(*inputs: Any) -> Any:
            return self._task.reference(*inputs), [data_in(inputs)[i] for i in self._compared]

        task, spec = self._task, self._spec
        task = dataclasses.replace(task, reference=with_updates) if self._compared else task
        return Oracle(task, seeded, spec.dtype, spec.request.check, self.is_tf32)

    @property
    def is_tf32(self) -> bool:
        return "tf32" in self._spec.reference_work.matrix_flops

    def _targets(self) -> list[torch.Tensor]:
        fill = torch.Tensor.zero_ if self._spec.request.candidate.zeroed else poison
        forms = self.forms if self.out_param else []
        return [fill(torch.empty(shape, dtype=dtype, device=on)) for shape, dtype, on in forms]

    def _make_way(self, timed: bool, cold: bool) -> None:
        if self._device.torch_device.type == "cuda":
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            # The driver clears freed memory in the background, which would take bandwidth from a
            # timed call. By then the candidate's allocator has all the room that a call needs.
            if cached > _MOST_CACHED_BYTES and not timed:
                self._device.release_memory()
            if cold:
                self._device.flush_cache()  # here, where it is in no trace of the candidate's
        self._device.synchronize()

    def _answer(self, made: _MadeCall) -> Any:
        try:
            outputs = [self._shared_tensors.open(decode(Shared, each)) for each in made.offered]
        except (ValueError, TypeError, AttributeError, OSError) as error:
            raise Wrong(f"its outputs cannot be read: {error}") from error
        if len(outputs) != len(self.forms):
            hint = "" if outputs else ". To write into arguments, add candidate.out_param=true"
            raise Wrong(f"it returned {len(outputs)} outputs, expected {len(self.forms)}{hint}")
        return self.nested([*outputs, *(made.exposed[index] for index in self._compared)])

    def nested(self, outputs: list[torch.Tensor]) -> Any:
        """Returns the outputs as the reference nests them, if the task has a check of its own."""
        if self._task.check and self._structure.num_leaves == len(outputs):
            return tree_unflatten(outputs, self._structure)
        return outputs
