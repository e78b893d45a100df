"""Reports the device and the versions that this interpreter sees."""

import contextlib
import platform

import torch

from harness.core.device import Platform
from harness.engine.timing.devices import open_device
from harness.engine.worker.channel import Channel


def run(channel: Channel, kind: str) -> None:
    device = open_device(kind)
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(ImportError):
        import triton

        versions["triton"] = triton.__version__
    channel.send("gpus", torch.cuda.device_count())
    channel.send("platform", Platform(device.info(), versions | device.versions()))
