"""Writes the text of a task file that needs only torch."""

import math
from dataclasses import dataclass

import torch

from harness.engine.regions.values import makers_for
from harness.engine.tensors import dtype_name

_FILE = """\
{summary!r}

import torch
import torch.nn.functional as F

aten = torch.ops.aten
SHAPE = {shape!r}
DTYPE = {dtype!r}
DTYPES = [DTYPE]


{reference}
{makers}
def make_inputs(*, dtype, device, **shape):
    assert shape == SHAPE, "this file holds for the sizes that it was recorded with"
    with torch.device(device):
        return [
{inputs}        ]
"""
_NAMED_INPUTS = 3  # those in a run's name


@dataclass(frozen=True)
class Given:
    """One of a task's inputs."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    maker: str  # source that makes it


def task_text(
    summary: str, source: str, inputs: list[Given], takes_blank: bool, dtype: str | None = None
) -> str:
    """Returns a task file. `source` defines its `reference`, which takes the inputs."""
    makers = [each.maker for each in inputs] + ["torch.empty(0)"] * takes_blank
    return _FILE.format(
        summary=summary,
        shape={f"x{at}": list(e.shape) for at, e in enumerate(inputs[:_NAMED_INPUTS])},
        dtype=dtype or main_dtype([(e.dtype, math.prod(e.shape)) for e in inputs]) or "fp32",
        reference=source,
        makers=makers_for(makers),
        inputs="".join(f"            {each},\n" for each in makers),
    )


def main_dtype(tensors: list[tuple[torch.dtype, int]]) -> str | None:
    """Returns the dtype of the largest tensor of floats. Each is given with its size."""
    floats = [each for each in tensors if dtype_name(each[0]) and each[0] != torch.int8]
    return dtype_name(max(floats, key=lambda each: each[1])[0]) if floats else None
