"""Reports the device and the versions that this interpreter sees."""

import contextlib
import platform

import torch

from harness.model.device import Platform
from harness.worker.channel import Channel
from harness.worker.devices import open_device


def run(channel: Channel, kind: str) -> None:
    device = open_device(kind)
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(ImportError):
        import triton

        versions["triton"] = triton.__version__
    channel.send("gpus", torch.cuda.device_count())
    channel.send("platform", Platform(device.info(), versions | device.versions()))
