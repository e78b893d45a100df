"""Checks and times implementations of one task. Whatever goes wrong with one harms no other."""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from harness.core.events import CodeGenerated, Need
from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.core.results import GRAPHED
from harness.core.spec import Spec
from harness.engine.checking.correctness import Finding, Oracle
from harness.engine.checking.inputs import SeededInputs
from harness.engine.graph.counting import operator_bytes
from harness.engine.graph.obstacles import REFUSALS
from harness.engine.graph.products import is_wide
from harness.engine.graph.recording import record
from harness.engine.graph.rewriting import Unwritten
from harness.engine.graph.steps import Graph
from harness.engine.graph.whole_calls import WHOLE_CALLS
from harness.engine.inspecting.launches import inspected, is_inspectable
from harness.engine.kernels.compiling import CompileWatch, without_recompiles
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.incumbents import implementations_of
from harness.engine.kernels.recorded import Recorded, Shortfall, too_wide
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs
from harness.engine.timing.devices import Device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import TimedCall, Timer, create_timer
from harness.engine.trials.claims import Claims
from harness.engine.trials.log import TrialLog
from harness.system.errors import explain


class DeviceFault(BaseException):
    """The device's context is lost, and nothing more can run in this process."""


class Bench:
    def __init__(self, log: TrialLog, task: Task, spec: Spec, device: Device) -> None:
        self._log, self._task, self._spec, self._device = log, task, spec, device
        self.device, self.info, self.dtype = device.torch_device, device.info(), spec.dtype
        self.correct: dict[str, Implementation] = {}
        self.unwritten: dict[str, Unwritten] = {}  # why a kind of pattern was not rewritten
        self.claims: Claims | None = None  # where helpers compile too
        self._built_s: dict[str, float] = defaultdict(float)
        self._inputs = SeededInputs(task, spec, device.torch_device)
        self._forward = task.backward.forward if task.backward else task
        self._run_reference()

    def _run_reference(self) -> None:
        self._log.step("making the inputs")
        self._inputs.fresh()
        self._log.step("running the reference")
        self._oracle = self._oracle_of(self._task, self._inputs)
        for warning in self._oracle.warnings:
            self._log.warn(warning)

    @functools.cached_property
    def recorded(self) -> Recorded:
        has_tf32 = "tf32" in self.info.precisions
        return Recorded(self._forward.reference, self.forward_inputs, has_tf32)

    def forward_inputs(self) -> Inputs:
        inputs, backward = self._inputs.fresh(), self._task.backward
        return backward.forward_inputs(inputs) if backward else inputs

    def _oracle_of(self, task: Task, inputs: SeededInputs) -> Oracle:
        tf32 = "tf32" in self._spec.reference_work.matrix_flops
        return Oracle(task, inputs, self._spec.dtype, self._spec.request.check, tf32)

    def problem(self) -> Problem:
        """Returns the task as incumbents see it: a forward pass, even if its gradient is timed."""
        return Problem(
            self._forward,
            self.forward_inputs(),
            self._device.torch_device,
            self._spec.dtype,
            self.recorded,
            lambda: self._forward_oracle.forms,
            self._accepts,
            self.correct.__contains__,
            self._spec.is_built_in,
            self._spec.request.env.inductor,
        )

    def _accepts(self, answer: Any) -> bool:
        oracle = self._forward_oracle
        return not (oracle.blind_spot or oracle.check(answer).complaint)

    @functools.cached_property
    def _forward_oracle(self) -> Oracle:
        if not self._task.backward:
            return self._oracle
        inputs = SeededInputs(self._forward, self._spec, self._device.torch_device)
        return self._oracle_of(self._forward, inputs)

    def implementations(self, incumbent: str) -> Iterator[Implementation]:
        pending = implementations_of(incumbent, self.problem())
        while True:
            implementation = None
            with self.isolated("preparing", incumbent):
                implementation = next(pending, None)
            if implementation is None:
                return
            yield implementation

    def bound(self, implementation: Implementation, draw: int | None = None) -> TimedCall:
        inputs, backward = self._inputs.fresh(draw), self._task.backward
        if backward and not implementation.gives_gradients:
            return backward.after(implementation.call, inputs)
        return functools.partial(implementation.call, *inputs)

    def check(self, implementation: Implementation) -> None:
        name = implementation.name
        if implementation.shortfall:
            patterns = implementation.shortfall.patterns
            self.unwritten |= {kind: each for kind, each in patterns.items() if each.why}
        if implementation.source:
            self._log.send(CodeGenerated(name, implementation.source))
        doing = "compiling" if implementation.compiled or implementation.is_opaque else "checking"
        turn = self._device.turns.quiet() if implementation.searches else contextlib.nullcontext()
        with self.isolated(doing, name, implementation.is_attempt), turn:
            with implementation.context():
                if implementation.compiled:
                    self._compile(implementation)
                elif implementation.is_opaque:
                    self._build(implementation)
            finding = self._finding(implementation)
            if finding.complaint and implementation.is_attempt:
                raise NotApplicable(finding.complaint)
            status = finding.status if finding.complaint else "checked"
            self._log.report(
                name,
                status=status,
                reason=finding.complaint,
                error=finding.error,
                call=implementation.call_name,
                is_guess=implementation.is_guess,
            )
            if not finding.complaint:
                self.correct[name] = implementation
                self._watch_operators(implementation)

    def _finding(self, implementation: Implementation) -> Finding:
        def answer(draw: int | None = None) -> Any:
            with implementation.context():
                outputs = self.bound(implementation, draw)()
            self._device.synchronize()
            return outputs

        oracle = self._oracle
        if oracle.blind_spot and (implementation.is_attempt or implementation.is_opaque):
            return Finding(None, oracle.blind_spot, is_sure=False)
        finding = oracle.finding_for(answer)
        # Torch's own tools are taken to be right where nothing shows otherwise.
        return finding if finding.is_sure or implementation.is_opaque else Finding(finding.error)

    def _compile(self, implementation: Implementation) -> None:
        name, watch = (
            implementation.name,
            CompileWatch(self._log.warn, self._spec.request.env.inductor),
        )
        if self.claims:
            self.claims.wait_for(name, self._device.turns)
        self._inputs.fresh()
        started = self._working_s()
        try:
            with watch.watching():
                self.bound(implementation)()
                self._device.synchronize()
        finally:
            self._log.report(name, graph_breaks=watch.graph_breaks)
        # The count would leave out what runs eagerly, or take in the forward pass.
        moved = None if watch.graph_breaks or self._task.backward else watch.moved_bytes
        self._log.report(name, compile_s=self._working_s() - started, moved_bytes=moved)
        file = f"{name}.compiled" if implementation.source else name
        self._log.send(CodeGenerated(file, "\n\n".join(watch.code)))

    def _build(self, implementation: Implementation) -> None:
        with self.building(implementation.name):
            self.bound(implementation)()

    @contextlib.contextmanager
    def building(self, name: str, need: Need = Need.QUIET) -> Iterator[None]:
        """Counts the time inside as the implementation's compile time.

        It needs a quiet device unless told otherwise, since a kernel may tune itself.
        """
        self._log.step("compiling", name)
        started = self._working_s()
        with self._device.turns.needing(need):
            yield
            self._device.synchronize()
        self._built_s[name] += self._working_s() - started
        self._log.report(name, compile_s=self._built_s[name])

    def _working_s(self) -> float:
        """Reads a clock that stands still while this process waits for its turn."""
        return time.monotonic() - self._device.turns.waited_s

    def _watch_operators(self, implementation: Implementation) -> None:
        """Counts what an implementation that is neither compiled nor opaque reads and writes."""
        if implementation.compiled or implementation.is_opaque or implementation.name == GRAPHED:
            return
        graph = self._operators_of(implementation)
        self._log.report(implementation.name, moved_bytes=operator_bytes(graph) or None)
        if graph.steps and implementation.shortfall and not implementation.source:
            shortfall = Shortfall(precisions=too_wide(graph, filter(is_wide, graph.steps)))
            checked = dataclasses.replace(implementation, shortfall=shortfall)
            self.correct[implementation.name] = checked

    def _operators_of(self, implementation: Implementation) -> Graph:
        """Records a call of its own, since some operators take another path when watched.

        The reference's is the trial's one recording, unless that has a library call as one step.
        """
        if implementation.call is self._task.reference:
            graph = self.recorded.graph
            if not any(step.name in WHOLE_CALLS for step in graph.steps):
                return graph
        with contextlib.suppress(Exception), implementation.context():  # if it cannot be watched
            call, inputs = self.bound(implementation), self._inputs.fresh()
            return record(call, inputs, self.recorded.has_tf32, whole_calls=False)
        return Graph(self.device)

    def skip(self, name: str, reason: str) -> None:
        self._log.report(name, status="skipped", reason=reason)

    def first_look_us(self, name: str) -> float | None:
        """Returns a short reading of its time, if it is right."""
        brief = dataclasses.replace(self._spec.request.timer, min_samples=1, max_s=0.01)
        timings = self._sample([name] if name in self.correct else [], brief)
        return timings[name].time_us if timings else None

    def time(self, names: list[str]) -> dict[str, Timing]:
        timings = self._sample(
            [each for each in names if each in self.correct], self._spec.request.timer
        )
        for name, timing in timings.items():
            self._log.report(name, status="ok", timing=timing)
        return timings

    def inspect(self, timings: Mapping[str, Timing]) -> None:
        """Reports the resources of each one's kernels. Do it last, since tracing slows launches."""
        for name, timing in timings.items():
            if not (name in self.correct and is_inspectable(timing)):
                continue
            self._log.step("looking at its kernels", name)
            try:
                with self.correct[name].context():
                    found = inspected(self._call_to_time(self.correct[name]), self._device)
                self._log.report(name, resources=found.resources)
            except Exception as error:  # its time stands
                self._log.warn(f"{name}'s kernels could not be looked at: {explain(error, 200)}")

    def time_alone_us(self, call: TimedCall) -> float:
        settings = self._spec.request.timer
        call()
        return sample({"": call}, self._timer, self._device, settings, matrix_work=True)[""].time_us

    @functools.cached_property
    def _timer(self) -> Timer:
        self._log.step("starting the timer")
        settings = self._spec.request.timer
        timer = create_timer(settings.name, self._device, settings)
        self._log.timer(settings.name, timer.name, self._device.torch_device.type == "cuda")
        return timer

    def _sample(self, names: list[str], settings: TimerSettings) -> dict[str, Timing]:
        calls = {}
        for name in names:
            with self._timing(name):
                calls[name] = self._call_to_time(self.correct[name])
        if not calls:
            return {}
        timings = sample(
            calls,
            self._timer,
            self._device,
            settings,
            matrix_work=bool(self._spec.reference_work.matrix_flops),
            guard=self._timing,
        )
        for name in set(names) - set(timings):
            del self.correct[name]  # it failed while it was timed
        return timings

    def _call_to_time(self, implementation: Implementation) -> TimedCall:
        return self.bound(implementation)

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        implementation = self.correct[name]
        with self.isolated("timing", name), contextlib.ExitStack() as stack:
            stack.enter_context(implementation.context())
            if implementation.compiled:
                stack.enter_context(without_recompiles(self._log.warn))
            yield

    @contextlib.contextmanager
    def isolated(self, doing: str, name: str, is_attempt: bool = False) -> Iterator[None]:
        """Makes whatever goes wrong inside this implementation's outcome, so it harms no other."""
        self._log.step(doing, name)
        try:
            yield
            self._device.synchronize()
        except NotApplicable as why:
            self.skip(name, str(why))
        except (Exception, SystemExit) as error:
            status = "skipped" if is_attempt and isinstance(error, REFUSALS) else "failed"
            if status == "failed" and (is_attempt or doing == "preparing"):
                traceback.print_exc()  # the fault is in the harness's own code
            self._log.report(name, status=status, reason=explain(error))
            traceback.clear_frames(error.__traceback__)  # they hold the call's tensors
            try:
                self._device.synchronize()
            except RuntimeError as fault:
                raise DeviceFault from fault
            self._device.turns.note_failure()
            self._device.release_memory()
