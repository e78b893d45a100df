"""The compiled reference with its matrix work brought back to the inputs' precision."""

import dataclasses
import functools

import torch

from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem

_TARGETS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def implementations(problem: Problem) -> list[Implementation]:
    if problem.dtype not in _TARGETS:
        raise NotApplicable(f"autocast does not target {problem.dtype}")
    if not problem.upcasts:
        raise NotApplicable("the reference computes in its inputs' precision")
    autocast = functools.partial(torch.autocast, problem.device.type, _TARGETS[problem.dtype])
    return [dataclasses.replace(compiled("autocast", problem.task.reference), context=autocast)]
