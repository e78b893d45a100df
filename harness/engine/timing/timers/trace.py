"""The default timer: the GPU's own record of each kernel, read through torch's profiler.

A sample is one call on a cold cache, from its first kernel's start to its last one's end, on all
streams.
"""

import dataclasses

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, Timer, events
from harness.engine.timing.timers._head_start import HeadStart
from harness.engine.timing.timers._records import LostRecords, split_calls, timing_of
from harness.engine.timing.timers._tracing import Tracer

_ATTEMPTS = 4


class Trace:
    name = "trace"
    bare = False

    def __init__(self, device: Device) -> None:
        self._device = device
        # Launches are slow just after the profiler starts. Later samples need no spin that long.
        self._first_start, self._later_start = HeadStart(), HeadStart()
        self._tracer = Tracer()

    def read(self, call: TimedCall, calls: int) -> Timing:
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._read(call, calls)
            except LostRecords:
                continue
        return self._read(call, calls)

    def _read(self, call: TimedCall, calls: int) -> Timing:
        held: list[bool] = []
        self._tracer.start()
        try:
            while sum(held) < calls:
                held.append(self._sample(call, self._later_start if held else self._first_start))
        finally:
            records, launches = self._tracer.stop()
        traced = split_calls(records, launches, len(held))
        timing = timing_of([each for each, keep in zip(traced, held, strict=True) if keep])
        may_wait = any(e.has_given_up_on(call) for e in (self._first_start, self._later_start))
        return dataclasses.replace(timing, is_queued=not may_wait)

    def _sample(self, call: TimedCall, head_start: HeadStart) -> bool:
        self._device.flush_cache()
        # A stream that waits for nothing would otherwise run beside the flush.
        self._device.synchronize()
        head_start.begin(call)
        self._tracer.mark()
        outputs = call()
        held = head_start.held(call)
        self._device.synchronize()
        self._tracer.mark()
        del outputs  # only now, since another stream may have been writing them
        return held


def create(device: Device, settings: TimerSettings) -> Timer:
    if device.torch_device.type == "cuda":
        try:
            timer = Trace(device)
            timer.read(device.flush_cache, 1)
        except (RuntimeError, AssertionError):  # no CUPTI, or another profiler holds it
            pass
        else:
            return timer
    return events.create(device, settings)
