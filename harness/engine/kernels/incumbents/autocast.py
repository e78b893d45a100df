"""The compiled reference with its matrix work brought back to the inputs' precision."""

import dataclasses
import functools

import torch

from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.recorded import Shortfall

_TARGETS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_SERVED = ("bf16", "fp16")


def implementations(problem: Problem) -> list[Implementation]:
    if problem.dtype not in _TARGETS:
        raise NotApplicable(f"autocast does not target {problem.dtype}")
    if not problem.recorded.upcasts:
        raise NotApplicable("the reference computes in its inputs' precision")
    autocast = functools.partial(torch.autocast, problem.device.type, _TARGETS[problem.dtype])
    before = problem.recorded.shortfall
    shortfall = Shortfall(
        before.patterns, tuple(each for each in before.precisions if each not in _SERVED)
    )
    whole = compiled("autocast", problem.task.reference)
    return [dataclasses.replace(whole, context=autocast, shortfall=shortfall)]
