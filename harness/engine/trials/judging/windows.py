"""Times one call of a candidate.

A window opens before the call's values exist, and closes after its answer has been checked. So
whatever the candidate did for that answer, from any thread and on any stream, lies inside it.
"""

import time
from typing import Any, Protocol

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, create_timer
from harness.engine.timing.timers._head_start import HeadStart
from harness.engine.timing.timers._records import LostRecords, split_calls, timing_of
from harness.engine.timing.timers._tracing import Tracer
from harness.engine.trials.judging import Wrong

# Four markers, and the spin.
_OWN_RECORDS = 5


class Window(Protocol):
    name: str

    def open(self) -> None: ...

    def time(self, call: TimedCall) -> Any: ...

    def close(self) -> Timing | None:
        """Returns the call's time, or None for a sample that must be taken again."""


class Traced:
    name = "trace"

    def __init__(self, device: Device) -> None:
        self._device, self._tracer, self._head_start = device, Tracer(), HeadStart()
        self._held = False

    def open(self) -> None:
        self._tracer.start()
        self._tracer.mark()

    def time(self, call: TimedCall) -> Any:
        self._head_start.begin(self)
        self._tracer.mark()
        self._tracer.mark()
        answer = call()
        self._held = self._head_start.held(self)
        return answer

    def close(self) -> Timing | None:
        self._device.synchronize()
        self._tracer.mark()
        records, launches = self._tracer.stop()
        try:
            _, own = split_calls(records, launches, 2)
        except LostRecords:
            return None
        if len(records) > len(own) + _OWN_RECORDS:
            raise Wrong("it ran work on the GPU before it was called")
        return timing_of([own]) if self._held else None


class Walled:
    """Times a call on the host's clock, for a CPU or for a GPU without a profiler.

    Only what the call waits for lies inside this window.
    """

    name = "wall"

    def __init__(self, device: Device, cold: bool) -> None:
        self._device, self._cold, self._us = device, cold, 0.0

    def open(self) -> None:
        pass

    def time(self, call: TimedCall) -> Any:
        # Held here, so that the call cannot swap them.
        clock, synchronize = time.perf_counter_ns, self._device.synchronize
        if self._cold:
            self._device.flush_cache()
            synchronize()
        start = clock()
        answer = call()
        synchronize()
        self._us = (clock() - start) / 1e3
        return answer

    def close(self) -> Timing:
        return Timing((self._us,))


def create_window(device: Device, cold: bool) -> Window:
    traces = create_timer("trace", device, TimerSettings()).name == "trace"
    return Traced(device) if traces else Walled(device, cold)
