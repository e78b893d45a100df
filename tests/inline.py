"""The engine in the test's own process: no worker, no calibration and no store."""

import torch

from harness.config.points import points_of
from harness.core.ceilings import from_datasheet
from harness.core.datasheets import datasheets
from harness.core.device import Platform
from harness.core.logged import run_of
from harness.core.measurement import Measurement
from harness.core.verdict import verdict_of
from harness.engine.tasks.describing import describe_task
from harness.engine.tasks.loading import load_task, sources_of
from harness.engine.tasks.sizing import Rules
from harness.engine.tf32 import allowing_tf32
from harness.engine.timing.devices import open_device
from harness.engine.trials.incumbents import time_incumbents

BRIEF = "incumbent=eager", "timer=best_of", "timer.warmup=0", "timer.calls=2"
H100 = from_datasheet(datasheets()["h100_sxm"])


def spec_for(words, cache):
    [point] = points_of([*BRIEF, *map(str, words)])
    return spec_from(point.request, cache)


def spec_from(request, cache):
    """A card's name makes it a projected run."""
    timed = not request.hardware.is_datasheet
    rules = Rules(not timed, request.task.path is not None, 0, torch.device("cpu"), timed)
    with torch.no_grad(), allowing_tf32(None):
        return describe_task(request, sources_of(request.task), cache, rules, on_cpu=timed)[0]


def run_inline(words, cache):
    spec, device = spec_for(words, cache), open_device("cpu")
    platform = Platform(device.info(), {"python": "3", "torch": torch.__version__})
    if spec.request.hardware.is_datasheet:
        measurement = Measurement(platform, from_datasheet(spec.request.hardware))
    else:
        task = load_task(spec, cache, device.torch_device)
        trial = time_incumbents(task, spec, device, H100, [].append)
        measurement = Measurement(platform, H100, (trial,))
    return run_of(spec, measurement, verdict_of(spec, measurement))
