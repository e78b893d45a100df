"""Keeps a worker ready for the next candidate, so that a round need not open the device."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from harness.core.device import DeviceInfo
from harness.core.jobs import AwaitCandidate
from harness.core.spec import Spec
from harness.runner.device_lock import holding_device, is_wanted
from harness.runner.environments import Environment
from harness.runner.workers import Worker
from harness.system.observer import Observer

_MOST_IDLE_S = 120.0
_POLL_S = 0.02


@dataclass(frozen=True)
class _Ready:
    worker: Worker
    environment: Environment
    timer: str  # it has started the profiler only if that is this timer's


class Standby:
    """One device's ready worker. Only one thread at a time may use it.

    Other runs would take that worker for a neighbour, so the device's lock is kept with it. Both
    are given up as soon as any run asks for the lock.
    """

    def __init__(self) -> None:
        self._lock = contextlib.ExitStack()
        self._used: list[Environment] | None = None  # None: the lock is not held
        self._ready: _Ready | None = None
        self._watcher: threading.Thread | None = None
        self._is_back = threading.Event()

    @contextlib.contextmanager
    def holding(self, device: DeviceInfo, observer: Observer) -> Iterator[list[Environment]]:
        """Holds the device as `holding_device` does, and keeps it for a worker that is ready."""
        self._stop_watching()
        if is_wanted(device):
            self.close()
        if self._used is None:
            self._used = self._lock.enter_context(holding_device(device, observer))
        try:
            self._used[:] = set(self._used)
            yield self._used
        except BaseException:
            self.close()
            raise
        if not self._ready:
            self.close()
            return
        self._watcher = threading.Thread(target=self._watch, args=[device], daemon=True)
        self._watcher.start()

    def prepare(self, environment: Environment, spec: Spec, kind: str) -> None:
        """Starts the next worker. Call it once nothing more is timed while the device is held."""
        self.dismiss()
        environment.expect_compiles()
        worker = environment.new_worker()
        worker.give(AwaitCandidate(spec, device=kind), environment.surroundings({}))
        self._ready = _Ready(worker, environment, spec.request.timer.name)

    def take(self, environment: Environment, spec: Spec) -> Worker | None:
        """Returns the ready worker, if it can judge this Spec. Otherwise it is dismissed."""
        ready, wanted = self._ready, (environment, spec.request.timer.name)
        if ready and ready.worker.is_waiting and (ready.environment, ready.timer) == wanted:
            self._ready = None
            return ready.worker
        self.dismiss()
        return None

    def dismiss(self) -> None:
        if ready := self._ready:
            self._ready = None
            ready.worker.end()
            ready.worker.settle()

    def close(self) -> None:
        """Ends the ready worker, and lets go of the device. It can be used again afterwards."""
        self._stop_watching()
        self._let_go()

    def _watch(self, device: DeviceInfo) -> None:
        deadline = time.monotonic() + _MOST_IDLE_S
        while not self._is_back.wait(_POLL_S):
            if is_wanted(device) or time.monotonic() > deadline:
                self._let_go()
                return

    def _stop_watching(self) -> None:
        if watcher := self._watcher:
            self._is_back.set()
            watcher.join()
            self._is_back.clear()
            self._watcher = None

    def _let_go(self) -> None:
        self.dismiss()
        self._used = None
        self._lock.close()
