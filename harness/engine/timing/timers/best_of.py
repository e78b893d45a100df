"""The classic recipe: the least of five event pairs, on a warm cache."""

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, Timer


class BestOf:
    name = "best_of"
    bare = True

    def __init__(self, device: Device, settings: TimerSettings) -> None:
        self._device = device
        self._warmup = 5 if settings.warmup is None else settings.warmup
        self._calls = settings.calls or 5

    def read(self, call: TimedCall, calls: int) -> Timing:
        for _ in range(self._warmup):
            call()
        self._device.synchronize()
        samples_us = tuple(self._device.elapsed_us(call) for _ in range(self._calls))
        return Timing(samples_us, best_of=True)


def create(device: Device, settings: TimerSettings) -> Timer:
    return BestOf(device, settings)
