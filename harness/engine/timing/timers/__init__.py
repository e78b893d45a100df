"""Timers. Each module is one, and defines `create`. When to read them is up to `sampling`."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, Protocol

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.timing.devices import Device

TimedCall = Callable[[], Any]


class Timer(Protocol):
    name: str
    # A bare timer follows a fixed recipe: it is read once, and ignores `calls`.
    bare: bool

    def read(self, call: TimedCall, calls: int) -> Timing: ...


def timer_names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]


def create_timer(name: str, device: Device, settings: TimerSettings) -> Timer:
    """Returns the timer of that name or, where the device cannot offer it, the next best."""
    timer: Timer = importlib.import_module(f"{__name__}.{name}").create(device, settings)
    return timer
