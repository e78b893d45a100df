"""The host's clock around one call on a cold cache. The CPU's timer."""

import time

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, Timer


class Wall:
    name = "wall"
    bare = False

    def __init__(self, device: Device) -> None:
        self._device = device

    def read(self, call: TimedCall, calls: int) -> Timing:
        samples_us = []
        for _ in range(calls):
            self._device.flush_cache()
            self._device.synchronize()
            start = time.perf_counter_ns()
            call()
            self._device.synchronize()
            samples_us.append((time.perf_counter_ns() - start) / 1e3)
        return Timing(tuple(samples_us))


def create(device: Device, settings: TimerSettings) -> Timer:
    return Wall(device)
