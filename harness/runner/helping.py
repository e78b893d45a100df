"""Has further workers compile a run's incumbents, while its own worker is busy with others."""

import contextlib
import dataclasses
import hashlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from harness.core.ceilings import Ceilings
from harness.core.codec import to_json
from harness.core.device import DeviceInfo
from harness.core.events import Need, OutcomeChanged
from harness.core.jobs import CompileAhead
from harness.core.measurement import Trial
from harness.core.spec import Spec
from harness.runner.environments import Environment
from harness.runner.lanes import lanes_for_one_run
from harness.runner.sharing import Seat, SharedDevice, bytes_of_a_seat
from harness.runner.supervision import incumbents_trial
from harness.runner.workers import Worker
from harness.system.errors import BadInput, Failure
from harness.system.observer import Observer

# How many compiles each incumbent usually brings.
_COMPILES = {"compile": 1, "max_autotune": 1, "autocast": 1, "rewritten": 2}


def helped_trial(
    environment: Environment,
    spec: Spec,
    device: DeviceInfo,
    ceilings: Ceilings,
    caches: dict[str, str],
    observer: Observer,
    seat: Seat | None = None,
) -> tuple[Trial, dict[str, str]]:
    """Returns what `incumbents_trial` does, with helpers if these caches have not seen the task.

    Helpers only fill the caches. They have ended before anything is timed. The caller holds the
    device's lock, or else has a seat, where other points keep the cores busy and it gets no helper.
    """
    given = environment, spec, device.kind, ceilings, caches, observer
    count, stamp = _helpers_for(spec, device), _stamp_of(spec, device, caches)
    if seat or count < 1 or stamp.exists():
        trial, files = incumbents_trial(*given, seat)
    else:
        with _leading(environment, spec, device, caches, count) as lead:
            trial, files = incumbents_trial(*given, lead, lead.claims)
        if lead.had_company and lead.fell_short:
            observer.step("measuring again, without helpers")
            trial, files = incumbents_trial(*given)
        trial = _with_compile_times(trial, lead.compile_s)
    if count > 0:
        with contextlib.suppress(OSError):  # the user may have chosen a cache that is read-only
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()
    return trial, files


def _with_compile_times(trial: Trial, helpers_s: dict[str, float]) -> Trial:
    """Returns the trial with the seconds of each helper's compile, in place of the cache's."""
    outcomes = (
        dataclasses.replace(each, compile_s=max(each.compile_s, helpers_s.get(each.name, 0)))
        if each.compile_s
        else each
        for each in trial.outcomes
    )
    return dataclasses.replace(trial, outcomes=tuple(outcomes))


def _helpers_for(spec: Spec, device: DeviceInfo) -> int:
    compiles = sum(_COMPILES.get(name, 0) for name in spec.request.incumbent.names)
    that_fit = int(device.memory_bytes // bytes_of_a_seat(spec.tensor_bytes))
    return min(compiles, that_fit, lanes_for_one_run(spec.request, device)) - 1


def _stamp_of(spec: Spec, device: DeviceInfo, caches: dict[str, str]) -> Path:
    """Returns the file which says that these caches hold this task's compiles for this card."""
    task = dataclasses.replace(spec.request.task, path=None, shape=spec.shape, dtype=spec.dtype)
    text = to_json([spec.sources.texts, task, spec.request.incumbent, device.name])
    name = hashlib.sha256(text.encode()).hexdigest()[:32]
    return Path(caches["TORCHINDUCTOR_CACHE_DIR"], "measured", name)


@contextlib.contextmanager
def _leading(
    environment: Environment, spec: Spec, device: DeviceInfo, caches: dict[str, str], count: int
) -> Iterator["_Lead"]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as claims:
        job = CompileAhead(spec, claims, device=device.kind)
        lead = _Lead(SharedDevice(), environment, job, caches, count)
        try:
            yield lead
        finally:
            lead.dismiss_helpers()


class _Silent(Observer):
    """Drops what the task prints in a helper, since the run's own worker prints it too."""

    def output(self, text: str) -> None:
        pass


class _Lead(Seat):
    """The seat of the run's own worker. Its helpers start when it first compiles."""

    def __init__(
        self,
        shared: SharedDevice,
        environment: Environment,
        job: CompileAhead,
        caches: dict[str, str],
        count: int,
    ) -> None:
        super().__init__(shared, 0)
        shared.place(self)
        self._environment, self._job, self._caches = environment, job, caches
        self._unstarted, self.claims = count, job.claims
        self._helpers: list[tuple[Worker, threading.Thread]] = []
        self.compile_s: dict[str, float] = {}  # by implementation, as the helpers took

    def wait_for(self, need: Need) -> int:
        if need is Need.ALONE:
            super().wait_for(Need.NOTHING)
            self.dismiss_helpers()
            return super().wait_for(Need.SHARED)
        while need is Need.NOTHING and self._unstarted:
            self._unstarted -= 1
            worker = self._environment.new_worker()
            thread = threading.Thread(target=self._help, args=[worker], daemon=True)
            self._helpers.append((worker, thread))
            thread.start()
        return super().wait_for(need)

    def dismiss_helpers(self) -> None:
        helpers, self._helpers, self._unstarted = self._helpers, [], 0
        for worker, _ in helpers:
            worker.kill()
        for _, thread in helpers:
            thread.join()

    def _help(self, worker: Worker) -> None:
        self._device.place(seat := Seat(self._device, 0))
        given = self._job, _Silent(), self._job.spec.request.timeout_s, self._caches, seat, worker
        with contextlib.suppress(BadInput, Failure):  # the run's own worker will meet it too
            report = self._environment.run(*given)
            for outcome in (each.outcome for each in report.every(OutcomeChanged)):
                self.compile_s |= {outcome.name: outcome.compile_s} if outcome.compile_s else {}
