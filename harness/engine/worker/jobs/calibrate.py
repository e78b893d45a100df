"""Measures the ceilings that the runner's cache lacks."""

import torch

from harness.engine.timing.calibration import Calibration
from harness.engine.timing.devices import open_device
from harness.engine.worker.channel import Channel
from harness.system.errors import explain


@torch.no_grad()
def run(channel: Channel, kind: str, bandwidth: bool, precisions: list[str]) -> None:
    device = open_device(kind)
    calibration = Calibration(device)
    if bandwidth:
        channel.step("measuring bandwidth")
        channel.send("bytes_per_s", calibration.bandwidths())
    for precision in precisions:
        channel.step(f"measuring the {precision} roof")
        device.release_memory()
        try:
            channel.send("flops_per_s", {precision: calibration.roof(precision)})
        except RuntimeError as error:
            channel.send("unmeasured", [precision, explain(error, 300)])
    channel.send("shared", calibration.shared)
