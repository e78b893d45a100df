"""Looks for a task's flaws on the CPU, at a reduced size."""

import dataclasses
from pathlib import Path

import torch

from harness.core.sizing import Sizing
from harness.engine.quality.flaws import flaws_of
from harness.engine.tasks.loading import load_task
from harness.engine.tasks.shrinking import reduced_shape
from harness.system.errors import explain

# Of the size that was aimed for. Beyond it a CPU would take minutes, or run out of memory.
_MOST_EXCESS = 100


def with_flaws(sizing: Sizing, cache: Path) -> Sizing:
    spec, cpu = sizing.spec, torch.device("cpu")
    assert spec
    try:
        task = dataclasses.replace(load_task(spec, cache, cpu), slices=None)
        shape, excess = reduced_shape(task, spec)
        if excess > _MOST_EXCESS:
            return dataclasses.replace(sizing, unsearched="no shape was found that suits a CPU")
        flaws = flaws_of(task, dataclasses.replace(spec, shape=shape), cpu)
    except (Exception, SystemExit) as error:
        return dataclasses.replace(sizing, unsearched=explain(error, 200))
    return dataclasses.replace(sizing, flaws=flaws)
