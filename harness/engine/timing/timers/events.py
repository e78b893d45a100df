"""A pair of device events around one call on a cold cache. Needs no profiler.

It reads a few microseconds more than the kernels take, and misses work on a stream that the
call does not wait for.
"""

import contextlib

import torch

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.internals import Missing
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, Timer
from harness.engine.timing.timers._head_start import HeadStart
from harness.engine.timing.timers.wall import Wall


class Events:
    name = "events"
    bare = False

    def __init__(self, device: Device) -> None:
        self._device = device
        self._head_start = HeadStart()

    def read(self, call: TimedCall, calls: int) -> Timing:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        samples_us: list[float] = []
        while len(samples_us) < calls:
            self._device.flush_cache()
            self._head_start.begin(call)
            start.record()
            call()
            end.record()
            held = self._head_start.held(call)
            self._device.synchronize()
            if held:
                samples_us.append(start.elapsed_time(end) * 1e3)
        return Timing(tuple(samples_us))


def create(device: Device, settings: TimerSettings) -> Timer:
    if device.torch_device.type == "cuda":
        with contextlib.suppress(Missing):
            return Events(device)
    return Wall(device)
