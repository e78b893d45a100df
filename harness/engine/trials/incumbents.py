"""One trial: builds and checks every incumbent, then times those that are right."""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Collection, Iterator

from harness.core.ceilings import Ceilings
from harness.core.events import CodeGenerated, Sink
from harness.core.measurement import Timing, Trial
from harness.core.request import TimerSettings
from harness.core.roofline import floor_of
from harness.core.spec import Spec
from harness.core.tiers import TIER_FROM
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.inputs import SeededInputs
from harness.engine.graph.counting import operator_bytes
from harness.engine.internals import keeping_saved_tensors
from harness.engine.kernels.compiling import CompileWatch, if_present, without_recompiles
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.incumbents import implementations_of
from harness.engine.tasks.task import Task
from harness.engine.timing.devices import Device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import Call, Timer, create_timer
from harness.engine.trials.log import TrialLog
from harness.engine.trials.settings import applied
from harness.system.errors import explain

# A first look at a time is rough, so it must be well inside the tier.
_CLEARLY_T4 = 0.95 * TIER_FROM["T3"]


class DeviceFault(BaseException):
    """The device's context is lost, and nothing more can run in this process."""


def time_incumbents(
    task: Task,
    spec: Spec,
    device: Device,
    ceilings: Ceilings,
    send: Sink,
    settled: Collection[str] = (),
) -> Trial:
    """`settled` names what an earlier trial already found bad, or died of."""
    log, asked = TrialLog(send), spec.request.incumbent
    with contextlib.ExitStack() as stack:
        stack.enter_context(applied(spec.request, device.torch_device))
        if task.backward:
            loss = "a compiled gradient may fail on its second call"
            stack.enter_context(if_present(keeping_saved_tensors, loss, log.warn))
        bench, decided = _Bench(log, task, spec, device), False
        clearly_t4_us = _CLEARLY_T4 * floor_of(spec.work, ceilings).us
        for incumbent in (name for name in asked.names if name not in settled):
            if decided:
                bench.skip(incumbent, "the tier was T4 already")
                continue
            found = [each for each in bench.implementations(incumbent) if each.name not in settled]
            for implementation in found:
                bench.check(implementation)
            decided = asked.until_t4 and bench.beats(found, clearly_t4_us)
        bench.time()
    return log.trial


class _Bench:
    def __init__(self, log: TrialLog, task: Task, spec: Spec, device: Device) -> None:
        self._log, self._task, self._spec, self._device = log, task, spec, device
        self._correct: dict[str, Implementation] = {}
        log.step("making the inputs")
        self._inputs = SeededInputs(task, spec, device.torch_device)
        self._inputs.fresh()
        log.step("running the reference")
        self._oracle = self._oracle_of(task, self._inputs)
        for warning in self._oracle.warnings:
            log.warn(warning)

    def _oracle_of(self, task: Task, inputs: SeededInputs) -> Oracle:
        tf32 = "tf32" in self._spec.work.matrix_flops
        return Oracle(task, inputs, self._spec.dtype, self._spec.request.check, tf32)

    def _problem(self) -> Problem:
        """Incumbents are forward passes, even where their gradients are to be timed."""
        task, inputs, oracle = self._task, self._inputs.fresh(), self._oracle
        spec, device = self._spec, self._device.torch_device
        asked = spec.request.task
        built_in = asked.path is None and asked.expr is None
        if backward := task.backward:
            task, inputs = backward.forward, backward.forward_inputs(inputs)
            oracle = oracle if built_in or task.library else self._forward_oracle
        return Problem(
            task,
            inputs,
            device,
            spec.dtype,
            oracle.upcasts,
            oracle.forms,
            lambda answer: not oracle.check(answer).complaint,
            built_in,
        )

    @functools.cached_property
    def _forward_oracle(self) -> Oracle:
        assert self._task.backward
        task = self._task.backward.forward
        return self._oracle_of(task, SeededInputs(task, self._spec, self._device.torch_device))

    def implementations(self, incumbent: str) -> list[Implementation]:
        problem = self._problem()
        with self._attempt("preparing", incumbent):
            return implementations_of(incumbent, problem)
        return []

    def _bound(self, implementation: Implementation) -> Call:
        inputs, backward = self._inputs.fresh(), self._task.backward
        if backward:
            return backward.after(implementation.call, inputs)
        return functools.partial(implementation.call, *inputs)

    def check(self, implementation: Implementation) -> None:
        name = implementation.name
        with self._attempt("compiling" if implementation.compiled else "checking", name):
            with implementation.context():
                if implementation.compiled:
                    self._compile(implementation)
                answer = self._bound(implementation)()
            self._device.synchronize()
            finding = self._oracle.check(answer)
            del answer
            status = "wrong" if finding.complaint else "checked"
            found = {"reason": finding.complaint, "error": finding.error}
            self._log.report(name, status=status, call=implementation.found, **found)
            if not finding.complaint:
                self._correct[name] = implementation
                self._watch_operators(implementation)

    def _compile(self, implementation: Implementation) -> None:
        name, watch = implementation.name, CompileWatch(self._log.warn)
        self._inputs.fresh()
        started = time.monotonic()
        try:
            with watch.watching():
                self._bound(implementation)()
                self._device.synchronize()
        finally:
            self._log.report(name, graph_breaks=watch.graph_breaks)
        # The count would leave out what runs eagerly, or take in the forward pass.
        moved = None if watch.graph_breaks or self._task.backward else watch.moved_bytes
        self._log.report(name, compile_s=time.monotonic() - started, moved_bytes=moved)
        self._log.send(CodeGenerated(name, "\n\n".join(watch.code)))

    def _watch_operators(self, implementation: Implementation) -> None:
        """In a call of its own, since some operators take another path when they are watched."""
        if not implementation.compiled:
            with contextlib.suppress(Exception), implementation.context():
                moved = operator_bytes(self._bound(implementation), self._inputs.fresh())
                self._log.report(implementation.name, moved_bytes=moved)

    def skip(self, name: str, reason: str) -> None:
        self._log.report(name, status="skipped", reason=reason)

    def beats(self, implementations: list[Implementation], limit_us: float) -> bool:
        """Whether a short reading of any that is right comes in under the limit."""
        names = [each.name for each in implementations if each.name in self._correct]
        brief = dataclasses.replace(self._spec.request.timer, min_samples=1, max_s=0.01)
        return any(each.time_us < limit_us for each in self._sample(names, brief).values())

    def time(self) -> None:
        for name, timing in self._sample(list(self._correct), self._spec.request.timer).items():
            self._log.report(name, status="ok", timing=timing)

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
                calls[name] = self._bound(self._correct[name])
        if not calls:
            return {}
        timings = sample(
            calls,
            self._timer,
            self._device,
            settings,
            matrix_work=bool(self._spec.work.matrix_flops),
            guard=self._timing,
        )
        for name in set(names) - set(timings):
            del self._correct[name]  # it failed while it was timed
        return timings

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        implementation = self._correct[name]
        with self._attempt("timing", name), contextlib.ExitStack() as stack:
            stack.enter_context(implementation.context())
            if implementation.compiled:
                stack.enter_context(without_recompiles(self._log.warn))
            yield

    @contextlib.contextmanager
    def _attempt(self, doing: str, name: str) -> Iterator[None]:
        """Whatever goes wrong inside is this implementation's outcome, and harms no other."""
        self._log.step(doing, name)
        try:
            yield
            self._device.synchronize()
        except NotApplicable as why:
            self.skip(name, str(why))
        except (Exception, SystemExit) as error:
            self._log.report(name, status="failed", reason=explain(error))
            traceback.clear_frames(error.__traceback__)  # they hold the call's tensors
            try:
                self._device.synchronize()
            except RuntimeError as fault:
                raise DeviceFault from fault
            self._device.release_memory()
