"""Lets several workers of one sweep use a device at once, and gives each its quiet turns."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from harness.core.device import DeviceInfo
from harness.core.events import Need
from harness.core.measurement import Timing, Trial
from harness.runner.device_lock import holding_device, is_wanted
from harness.runner.workers import WorkerError
from harness.system.observer import Observer

# After others' work, the driver clears the memory that they have freed, and the card is warm.
_SETTLING_S = 0.1
# A worker holds its context, a buffer to flush the cache, and a few copies of the task's tensors.
_BASE_BYTES, _COPIES = 1.5e9, 6
# The GPU itself leaves gaps of up to this long between kernels. Longer ones are waits for the host.
_GAP_US = 2.5
_MOST_WAITING_SHARE = 0.05


def bytes_of_a_seat(tensor_bytes: int) -> float:
    return _BASE_BYTES + _COPIES * tensor_bytes


class SharedDevice:
    """Holds a device's lock for as long as any point has a seat on it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seats: list[Seat] = []
        self._waiting: list[tuple[Seat, Need]] = []  # in the order in which they asked
        self._lock = contextlib.ExitStack()
        self._is_locking = self._is_closed = False
        self._locked_at = 0.0
        self._calm_at: list[tuple[Seat, float]] = []  # when each one's last work will have settled

    @contextlib.contextmanager
    def seat(self, device: DeviceInfo, tensor_bytes: int, observer: Observer) -> Iterator["Seat"]:
        """Waits until the point fits beside the others, and no other run has waited longer."""
        seat, came_at = Seat(self, bytes_of_a_seat(tensor_bytes)), time.monotonic()

        def may_sit() -> bool:
            if self._is_locking or not self._seats:
                return not self._is_locking
            fits = sum(each.bytes for each in (*self._seats, seat)) <= device.memory_bytes
            return fits and (came_at < self._locked_at or not is_wanted(device))

        with self._changed:
            self._wait_for(may_sit)
            is_first = self._is_locking = not self._seats
            self._seats.append(seat)
        try:
            if is_first:
                self._take_lock(device, observer)
            yield seat
        finally:
            with self._changed:
                self._seats.remove(seat)
                if not self._seats:
                    self._lock.close()
                self._changed.notify_all()

    def place(self, seat: "Seat") -> None:
        """Adds a seat for good, where the caller holds the device's lock and knows that it fits."""
        with self._changed:
            self._seats.append(seat)

    def _take_lock(self, device: DeviceInfo, observer: Observer) -> None:
        try:
            self._lock.enter_context(holding_device(device, observer))
        finally:
            with self._changed:
                self._is_locking, self._locked_at = False, time.monotonic()
                self._changed.notify_all()

    def grant(self, seat: "Seat", need: Need) -> int:
        """Waits until a seat's need is met. Returns how many other seats have a worker.

        Those that share go on together until none is left. Then those that need quiet take their
        turns.
        """
        with self._changed:
            self._waiting.append((seat, need))
            self.release(seat, has_worker=seat.need is not None)
            try:
                self._wait_for(lambda: self._is_free(seat, need))
            finally:
                self._waiting.remove((seat, need))
            seat.need, seat.since = need, time.monotonic()
            others = {each for each in self._seats if each is not seat and each.need}
            for each in (seat, *others) if others else ():
                each.had_company = True
            is_idle = others <= {each for each, _ in self._waiting}
            seat.had_busy_host |= need is Need.QUIET and not is_idle
            calm_at = max((at for each, at in self._calm_at if each is not seat), default=0)
        if need is Need.QUIET:
            time.sleep(max(0, calm_at - time.monotonic()))
        return len(others)

    def release(self, seat: "Seat", has_worker: bool = False) -> None:
        with self._changed:
            if seat.need in (Need.SHARED, Need.QUIET):
                now = time.monotonic()
                self._calm_at = [each for each in self._calm_at if each[1] > now]
                self._calm_at.append((seat, now + min(_SETTLING_S, now - seat.since)))
            seat.need = Need.NOTHING if has_worker else None
            self._changed.notify_all()

    def _is_free(self, seat: "Seat", need: Need) -> bool:
        held = {each.need for each in self._seats}
        for_quiet = [each for each, wanted in self._waiting if wanted is Need.QUIET]
        if need is Need.QUIET:
            return not held & {Need.SHARED, Need.QUIET} and for_quiet[0] is seat
        return need is Need.NOTHING or Need.SHARED in held or not (Need.QUIET in held or for_quiet)

    def wait_until_empty(self) -> None:
        """Waits until no point has a seat. Asking for the lock sooner would hold the others up."""
        with self._changed:
            self._wait_for(lambda: not self._seats)

    def _wait_for(self, is_ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._is_closed or is_ready())
        if self._is_closed:
            raise WorkerError("the sweep was stopped")

    def close(self) -> None:
        """Ends every wait, now and later, with a WorkerError."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


class Seat:
    """One point's place on a shared device. Its workers run one after another."""

    def __init__(self, device: SharedDevice, bytes: float) -> None:
        self._device, self.bytes = device, bytes
        self.need: Need | None = None  # what its worker has been given. None: it has no worker
        self.since = 0.0
        self.had_company = self.had_busy_host = False
        self.fell_short = False  # a worker died, or ran out of time or memory

    def wait_for(self, need: Need) -> int:
        return self._device.grant(self, need)

    @contextlib.contextmanager
    def with_a_worker(self) -> Iterator[None]:
        """Wraps a worker's whole life, from before it opens the device until it has let go."""
        try:
            self.wait_for(Need.SHARED)
            yield
        finally:
            self._device.release(self)

    def may_have_suffered(self, trials: Sequence[Trial]) -> bool:
        """Says whether the other workers may have changed an outcome, so that it must be redone.

        They can take the memory that it needs, or the cores that a kernel's launch waits for.
        """
        outcomes = (each for trial in trials for each in trial.outcomes)
        waits = any(_waits_for_host(each.timing) for each in outcomes if each.timing)
        return (self.had_company and self.fell_short) or (self.had_busy_host and waits)


def _waits_for_host(timing: Timing) -> bool:
    launches = sum(each.launches for each in timing.kernels)
    idle_us = timing.time_us - statistics.median(timing.busy_us or [0]) - _GAP_US * launches
    return not timing.is_queued and idle_us > _MOST_WAITING_SHARE * timing.time_us
