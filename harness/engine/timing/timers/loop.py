"""The mean of thirty calls back to back, after ten, on a warm cache."""

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, Timer


class Loop:
    name = "loop"
    bare = True

    def __init__(self, device: Device, settings: TimerSettings) -> None:
        self._device = device
        self._warmup = 10 if settings.warmup is None else settings.warmup
        self._calls = settings.calls or 30

    def read(self, call: TimedCall, calls: int) -> Timing:
        def repeat(times: int) -> None:
            for _ in range(times):
                call()

        repeat(self._warmup)
        self._device.synchronize()
        return Timing((self._device.elapsed_us(lambda: repeat(self._calls)) / self._calls,))


def create(device: Device, settings: TimerSettings) -> Timer:
    return Loop(device, settings)
