"""One trial: builds and checks every incumbent, then times those that are right."""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from harness.core.codec import decode
from harness.core.measurement import Outcome, Timing
from harness.core.request import TimerSettings
from harness.core.spec import Spec
from harness.core.tiers import TIER_FROM
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.inputs import SeededInputs
from harness.engine.graph.counting import operator_bytes
from harness.engine.kernels.compiling import (
    compiled_bytes,
    forbid_recompiles,
    keep_saved_tensors,
    set_inductor_options,
    watch_compile,
)
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.incumbents import implementations_of
from harness.engine.tasks.loading import ready_to_run, tasks_of
from harness.engine.tasks.task import Task
from harness.engine.tf32 import allow_tf32
from harness.engine.timing.devices import open_device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import Call, Timer, create_timer
from harness.engine.worker.channel import Channel
from harness.system.errors import explain

# A first look at a time is rough, so it must be well inside the tier.
_CLEARLY_T4 = 0.95 * TIER_FROM["T3"]


class DeviceFault(BaseException):
    """The device's context is lost, and nothing more can run in this process."""


@torch.no_grad()
def run(
    channel: Channel, spec: Any, cache: str, kind: str, settled: list[str], floor_us: float
) -> None:
    """`settled` names what an earlier worker already found bad, or died of."""
    bench = _Bench(channel, decode(Spec, spec), Path(cache), kind)
    asked, decided = bench.spec.request.incumbent, False
    for incumbent in (name for name in asked.names if name not in settled):
        if decided:
            bench.skip(incumbent, "the tier was T4 already")
            continue
        found = [each for each in bench.implementations(incumbent) if each.name not in settled]
        for implementation in found:
            bench.check(implementation)
        decided = asked.until_t4 and bench.beats(found, _CLEARLY_T4 * floor_us)
    bench.time()


class _Bench:
    def __init__(self, channel: Channel, spec: Spec, cache: Path, kind: str) -> None:
        self.spec, self._channel = spec, channel
        self._outcomes: dict[str, Outcome] = {}
        self._correct: dict[str, Implementation] = {}
        channel.step("making the inputs")
        self._device = open_device(kind)
        task = tasks_of(spec.sources, spec.request.task, cache)[spec.listed_shape]
        allow_tf32(spec.request.task.allow_tf32)
        set_inductor_options(spec.request.env.inductor)
        self._inputs = SeededInputs(task, spec, self._device.torch_device)
        self._inputs.fresh()
        self._task = ready_to_run(task, spec.sources, spec.request.task, self._device.torch_device)
        channel.step("running the reference")
        self._oracle = self._oracle_of(self._task, self._inputs)
        for warning in self._oracle.warnings:
            channel.send("warning", warning)

    def _oracle_of(self, task: Task, inputs: SeededInputs) -> Oracle:
        tf32 = "tf32" in self.spec.work.matrix_flops
        return Oracle(task, inputs, self.spec.dtype, self.spec.request.check, tf32)

    def _problem(self) -> Problem:
        """Incumbents are forward passes, even where their gradients are to be timed."""
        task, inputs, oracle = self._task, self._inputs.fresh(), self._oracle
        spec, device = self.spec, self._device.torch_device
        asked = spec.request.task
        built_in = asked.path is None and asked.expr is None
        if backward := task.backward:
            keep_saved_tensors()
            task = ready_to_run(backward.forward, spec.sources, asked, device)
            inputs = backward.forward_inputs(inputs)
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
        spec, device = self.spec, self._device.torch_device
        task = ready_to_run(self._task.backward.forward, spec.sources, spec.request.task, device)
        return self._oracle_of(task, SeededInputs(task, spec, device))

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
            self._report(name, status=status, call=implementation.found, **found)
            if not finding.complaint:
                self._correct[name] = implementation
                self._watch_operators(implementation)

    def _compile(self, implementation: Implementation) -> None:
        name, graph_breaks, code = implementation.name, list[str](), list[str]()
        self._inputs.fresh()
        started, before = time.monotonic(), compiled_bytes()
        try:
            with watch_compile(graph_breaks, code):
                self._bound(implementation)()
                self._device.synchronize()
        finally:
            self._report(name, graph_breaks=tuple(graph_breaks))
        # The count would leave out what runs eagerly, or take in the forward pass.
        moved = None if graph_breaks or self._task.backward else compiled_bytes() - before
        self._report(name, compile_s=time.monotonic() - started, moved_bytes=moved)
        self._channel.send("code", [name, "\n\n".join(code)])

    def _watch_operators(self, implementation: Implementation) -> None:
        """In a call of its own, since some operators take another path when they are watched."""
        if not implementation.compiled:
            with contextlib.suppress(Exception), implementation.context():
                moved = operator_bytes(self._bound(implementation), self._inputs.fresh())
                self._report(implementation.name, moved_bytes=moved)

    def skip(self, name: str, reason: str) -> None:
        self._report(name, status="skipped", reason=reason)

    def beats(self, implementations: list[Implementation], limit_us: float) -> bool:
        """Whether a short reading of any that is right comes in under the limit."""
        names = [each.name for each in implementations if each.name in self._correct]
        brief = dataclasses.replace(self.spec.request.timer, min_samples=1, max_s=0.01)
        return any(each.time_us < limit_us for each in self._sample(names, brief).values())

    def time(self) -> None:
        for name, timing in self._sample(list(self._correct), self.spec.request.timer).items():
            self._report(name, status="ok", timing=timing)

    @functools.cached_property
    def _timer(self) -> Timer:
        self._channel.step("starting the timer")
        settings = self.spec.request.timer
        timer = create_timer(settings.name, self._device, settings)
        self._channel.send("timer", timer.name)
        if (settings.name, timer.name) == ("trace", "events"):
            self._channel.send("warning", "The profiler gave no records, so events were used.")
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
            matrix_work=bool(self.spec.work.matrix_flops),
            guard=self._timing,
        )
        for name in set(names) - set(timings):
            del self._correct[name]  # it failed while it was timed
        return timings

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        implementation = self._correct[name]
        watch = forbid_recompiles if implementation.compiled else contextlib.nullcontext
        with self._attempt("timing", name), implementation.context(), watch():
            yield

    @contextlib.contextmanager
    def _attempt(self, doing: str, name: str) -> Iterator[None]:
        """Whatever goes wrong inside is this implementation's outcome, and harms no other."""
        self._channel.step(doing, name)
        try:
            yield
            self._device.synchronize()
        except NotApplicable as why:
            self.skip(name, str(why))
        except (Exception, SystemExit) as error:
            self._report(name, status="failed", reason=explain(error))
            traceback.clear_frames(error.__traceback__)  # they hold the call's tensors
            try:
                self._device.synchronize()
            except RuntimeError as fault:
                raise DeviceFault from fault
            self._device.release_memory()

    def _report(self, name: str, **facts: Any) -> None:
        known = self._outcomes.get(name, Outcome(name, "checking"))
        self._outcomes[name] = dataclasses.replace(known, **facts)
        self._channel.send("outcome", self._outcomes[name])
