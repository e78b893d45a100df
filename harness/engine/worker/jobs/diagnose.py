"""Tries the parts that a measurement relies on, for `harness doctor`."""

import torch

from harness.core.request import TimerSettings
from harness.engine.timing.devices import open_device
from harness.engine.timing.timers import create_timer
from harness.engine.worker.channel import Channel


def run(channel: Channel) -> None:
    device = open_device("auto")
    channel.send(
        "facts",
        {
            "gpu_build": bool(torch.version.cuda or torch.version.hip),
            "timer": create_timer("trace", device, TimerSettings()).name,
            "clocks": device.state() is not None,
        },
    )
