"""The device that the caller's tensors are on."""

import contextlib
import functools
from typing import Any

import torch

from harness.core.device import Platform
from harness.core.request import Request
from harness.engine.timing.devices import Device, open_device
from harness.engine.timing.probing import probe
from harness.engine.timing.timers import Timer, create_timer


def made_current(where: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(where) if where.type == "cuda" else contextlib.nullcontext()


@functools.cache
def opened(where: torch.device) -> tuple[Device, Timer, Platform]:
    """Returns the device with its timer and its platform, which are made once for the process.

    They hold the buffer that flushes the cache, and a profiler that is slow to start.
    """
    device = open_device(where.type)
    return device, create_timer("trace", device, Request().timer), probe(device).platform
