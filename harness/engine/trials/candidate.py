"""Judges a candidate, which must be right before, while and after it is timed."""

import dataclasses
import functools
import time
from collections.abc import Callable

from harness.core.codec import decode
from harness.core.events import AssemblyFound, CandidateFailed, FlawsFound, Sink
from harness.core.jobs import Surroundings
from harness.core.kernels import Resources
from harness.core.measurement import Outcome, Timing, Trial
from harness.core.results import CANDIDATE
from harness.core.spec import Spec
from harness.engine.checking.diagnosis import Diagnosis
from harness.engine.checking.draws import secret_seed
from harness.engine.inspecting.launches import Inspection, is_inspectable
from harness.engine.internals import Missing, dispatch_modes
from harness.engine.quality.flaws import flaws_of
from harness.engine.tasks.task import Task
from harness.engine.timing.devices import Device, open_device
from harness.engine.timing.sampling import LONGEST_REST_S, is_stable, merged
from harness.engine.trials.judging import Broken, Unchecked, Wrong
from harness.engine.trials.judging.calls import Calls, Checked
from harness.engine.trials.judging.candidate_side import CandidateSide
from harness.engine.trials.judging.follow_up import full_diagnosis
from harness.engine.trials.judging.fragility import fragility_of
from harness.engine.trials.judging.process import CandidateProcess
from harness.engine.trials.judging.rehearsal import rehearse_running
from harness.engine.trials.judging.shared_memory import use_shareable_memory
from harness.engine.trials.log import TrialLog
from harness.engine.trials.settings import applied
from harness.engine.trials.versions import report_version
from harness.system.errors import explain

_STATUSES = {Wrong: "wrong", Unchecked: "unchecked", Broken: "failed"}
_LEAST_SAMPLES = 3
_MOST_DROPPED = 12
# Calls between the last timed one and the last checked one, and the time that they may take.
_WEAR = 256, 1.0
# A reading on unchanging values must reach this share of the checked calls' time, less these µs.
_AGREEMENT = {"trace": (0.8, 2.0), "wall": (0.4, 100.0)}
# From outside, a call may take this many times its reading and an idle call, plus these µs.
_OUTSIDE = 2.0, 1000.0
# Each side of that is the least of up to this many calls, so that they outlast a busy moment.
_LOOKS = 16
_MOST_IDLING_S = 0.5
_PATIENCE_S = 20.0


def start_candidate_process(
    spec: Spec, kind: str, after_fork: Callable[[], None]
) -> CandidateProcess:
    """Forks the process in which the candidate will run.

    Call it before the task is loaded, since a process that has used the GPU cannot fork. The
    process gets ready for a task like that of `spec`.
    """

    def make_side() -> CandidateSide:
        after_fork()
        rehearse_running(spec, device := open_device(kind))
        return CandidateSide(device)

    if kind == "cuda":
        use_shareable_memory()
    return CandidateProcess(make_side)


def judge_candidate(
    task: Task,
    spec: Spec,
    device: Device,
    process: CandidateProcess,
    send: Sink,
    surroundings: Surroundings,
    known_flaws: dict[str, str] | None = None,
) -> Trial:
    """Runs the trial. `known_flaws` spare it the search for those of the task."""
    log = TrialLog(send)
    with applied(spec.request, device.torch_device):
        shown = _flaws(log, task, spec, device) if known_flaws is None else known_flaws
        for why in shown.values():
            log.warn(f"The task can be gamed: {why}.")
        is_stored, path = spec.candidate and spec.candidate.entry, spec.request.candidate.path
        version = None if is_stored else report_version(log, CANDIDATE, path or "")
        judge = _Judge(log, process, task, spec, device)
        try:
            outcome = judge.conduct(surroundings)
        except (Wrong, Unchecked, Broken) as error:
            outcome = Outcome(CANDIDATE, _STATUSES[type(error)], judge.phase + str(error))
            send(CandidateFailed(process.detail))
            if isinstance(error, Wrong) and (found := judge.diagnosis()):
                outcome = dataclasses.replace(outcome, error=found.error, fault=found.fault)
    flaws = (*shown, *outcome.flaws)
    log.conclude(
        dataclasses.replace(outcome, version=version, compile_s=judge.compile_s, flaws=flaws)
    )
    return log.trial


def _flaws(log: TrialLog, task: Task, spec: Spec, device: Device) -> dict[str, str]:
    """Searches the task for flaws, and returns what shows each.

    The built-in tasks are known to have none.
    """
    if spec.request.task.path is None and spec.request.task.expr is None:
        return {}
    log.step("looking for flaws in the task")
    try:
        flaws = flaws_of(task, spec, device.torch_device)
        log.send(FlawsFound(flaws))
    except Exception as error:
        flaws = {}
        log.warn(f"The task could not be searched for flaws: {explain(error, 200)}")
    device.release_memory()
    return flaws


class _Judge:
    def __init__(
        self, log: TrialLog, process: CandidateProcess, task: Task, spec: Spec, device: Device
    ) -> None:
        self._log, self._process, self._spec = log, process, spec
        self._on_gpu = device.torch_device.type == "cuda"
        self.phase = ""
        self.compile_s: float | None = None
        self._seen: list[Checked] = []
        log.step("running the reference")
        self._calls_for = functools.partial(Calls, log, process, task, device=device)
        self._calls, self._tests = self._calls_for(spec), task.tests
        self._inputs = task.passes.count if task.passes else 0
        for warning in self._calls.warnings:
            log.warn(warning)
        if self._calls.values.rescales:
            said = "The answer hardly depends on the seed, so the candidate's inputs were rescaled."
            log.warn(said)
        try:
            dispatch_modes()
        except Missing as missing:
            log.warn(f"{missing}, so a hook that the candidate leaves on torch goes unnoticed.")

    def conduct(self, surroundings: Surroundings) -> Outcome:
        if self._calls.blind_spot:
            raise Unchecked(f"it gets no score, since {self._calls.blind_spot}")
        self._process.ask("begin", self._spec, surroundings)
        timer, bare = self._process.ask(
            "prepare", self._calls.forms, bool(self._calls.values.models), self._inputs
        )
        self._log.timer(self._spec.request.timer.name, timer, self._on_gpu)
        is_timed = self._spec.request.candidate.timed
        idle_us = self._idle_us() if is_timed else 0
        self._check_first()
        self._check_tests()
        if not is_timed:
            self._check(secret_seed())
            reuses = ("candidate_reuses_output",) if self._process.ask("reuses_output") else ()
            right = Outcome(CANDIDATE, "ok", error=self._error, caveats=reuses)
            return self._after_hard_inputs(right)

        self.phase = "while it was timed, "
        reading = None if timer in ("trace", "wall") else self._read_timer()
        window, timing = self._sample(cold=not bare)
        share, slack_us = _AGREEMENT[window]
        retimed = bool(reading and reading.time_us < share * timing.time_us - slack_us)
        if reading and not retimed:
            timing = dataclasses.replace(reading, states=timing.states)

        self.phase = "after it was timed, "
        self._process.ask("repeat", *_WEAR)
        reuses = self._process.ask("reuses_output")
        if outside_us := self._contradiction(timing.time_us, idle_us):
            timing, retimed = Timing((outside_us,), states=timing.states), True
        flags = {"candidate_retimed": retimed, "candidate_reuses_output": reuses}
        caveats = tuple(name for name, holds in flags.items() if holds)
        outcome = Outcome(CANDIDATE, "ok", error=self._error, timing=timing, caveats=caveats)
        if is_inspectable(timing):
            outcome = dataclasses.replace(outcome, resources=self._resources())
        return self._after_hard_inputs(outcome)

    @property
    def _error(self) -> float | None:
        return max((each.error for each in self._seen if each.error is not None), default=None)

    def diagnosis(self) -> Diagnosis | None:
        self._limit_patience()
        return full_diagnosis(self._calls)

    def _resources(self) -> tuple[Resources, ...]:
        self._log.step("looking at its kernels", CANDIDATE)
        try:
            found = decode(Inspection, self._process.ask("inspect"))
        except Broken as error:
            self._log.warn(f"The candidate's kernels could not be looked at: {error}")
            return ()
        self._log.send(AssemblyFound(found.code))
        return found.resources

    def _after_hard_inputs(self, right: Outcome) -> Outcome:
        request = self._spec.request
        self._limit_patience()
        found = fragility_of(self._calls, self._process, self._log, secret_seed())
        if not found.findings:
            return right
        if request.check.hard:
            first = found.findings[0].removesuffix(".")
            outcome = Outcome(CANDIDATE, "wrong", first[0].lower() + first[1:])
        else:
            outcome = dataclasses.replace(right, caveats=(*right.caveats, "candidate_fragile"))
        flaws = ("initial_weights",) if found.skips_weights else ()
        return dataclasses.replace(outcome, fragile=found.findings, flaws=flaws)

    def _limit_patience(self) -> None:
        """Keeps a hang in the calls that follow from costing the verdict that is known."""
        self._process.patience_s = min(_PATIENCE_S, self._spec.request.timeout_s / 4)
        self._process.patience_s += 3 * (self.compile_s or 0)

    def _idle_us(self) -> float:
        readings, deadline = list[float](), time.monotonic() + _MOST_IDLING_S
        while len(readings) < _LOOKS:
            readings.append(self._calls.idle())
            if len(readings) >= _LEAST_SAMPLES and time.monotonic() > deadline:
                break
        return min(readings)

    def _check(self, seed: int, **how: bool) -> Checked:
        self._seen.append(self._calls.checked(seed, **how))
        return self._seen[-1]

    def _check_first(self) -> None:
        request, work = self._spec.request, self._spec.reference_work
        self._log.step("compiling", CANDIDATE)
        started = time.monotonic()
        self._calls.out_param, self._calls.saves_tensors = map(bool, self._process.ask("load"))
        self.compile_s = time.monotonic() - started
        try:
            first = self._check(request.seed)
        except Wrong:
            if not self._process.ask("give_weights"):
                raise
            first = self._check(request.seed)
        self.compile_s += first.outside_us / 1e6
        if (
            self._calls.answer_to(self._calls.values.for_seed(secret_seed()), is_guarded=True)
            is None
        ):
            said = "The candidate fails in guarded memory, so a write past its outputs is not seen."
            self._log.warn(said)
        for offset in range(1, request.candidate.seeds):
            self._check((request.seed + offset) % 2**63)
        # Biasing makes values alike, which would trouble a task that picks among them.
        picks = not all(dtype.is_floating_point for _, dtype, _ in self._calls.forms)
        if work.matrix_flops and "tf32" not in work.matrix_flops and not picks:
            self._check(request.seed, biased_rounding=True)

    def _check_tests(self) -> None:
        """Checks it at the further shapes that its task lists, unless it was made for one."""
        for shape in () if self._spec.request.candidate.factory else self._tests:
            self.phase = f"in the test {' '.join(f'{k}={v}' for k, v in shape.items())}, "
            calls = self._calls_for(dataclasses.replace(self._spec, shape=shape))
            calls.out_param, calls.saves_tensors = self._calls.out_param, self._calls.saves_tensors
            calls.checked(secret_seed())
        self.phase = ""
        if self._tests:  # the timer is read on the last call
            self._check(secret_seed())

    def _read_timer(self) -> Timing:
        self._log.step("timing", CANDIDATE)
        return decode(Timing, self._process.ask("read_timer"))

    def _sample(self, cold: bool) -> tuple[str, Timing]:
        """Times single calls on new values, checking each. Returns the window's name and time."""
        settings, readings, dropped = self._spec.request.timer, list[Timing](), 0
        deadline = time.monotonic() + settings.max_s
        while dropped < _MOST_DROPPED:
            if self._on_gpu and self._spec.reference_work.matrix_flops:
                time.sleep(LONGEST_REST_S)
            checked = self._check(secret_seed(), timed=True, cold=cold)
            if checked.timing is None:
                dropped += 1
                continue
            if not (checked.window in _AGREEMENT and 0 < checked.timing.time_us < float("inf")):
                raise Wrong("its process reported an impossible time")
            readings.append(checked.timing)
            timing = merged(readings)
            done = is_stable(timing, settings) or time.monotonic() > deadline
            if done and len(readings) >= _LEAST_SAMPLES:
                return checked.window, timing
        raise Broken("the profiler kept losing its records")

    def _contradiction(self, time_us: float, idle_us: float) -> float | None:
        """Returns the time on the judge's own clock, if it contradicts the candidate's reading."""
        factor, slack_us = _OUTSIDE
        for _ in range(_LOOKS):
            self._check(secret_seed())
            least_us = min(each.outside_us for each in self._seen if not each.window)
            if least_us <= factor * (time_us + idle_us) + slack_us:
                return None
        return least_us - idle_us
