"""Reads any of torch's matrix products in one form."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.layouts import Probe
from harness.engine.graph.operators import PRODUCTS
from harness.engine.graph.steps import Step, View
from harness.engine.graph.tracing import At
from harness.engine.tensors import torch_dtype

EIGHT_BIT = ("fp8", "int8")


@dataclass(frozen=True, eq=False)
class Factors:
    """Any product, as `batch` products of an m × k and a k × n matrix."""

    step: Step
    left: View
    right: View
    addend: View | None
    batch: int
    m: int
    k: int
    n: int

    def left_at(self, g: Tensor, m: Tensor, k: Tensor) -> At:
        return At(self.left, (g * self.m + m) * self.k + k)

    def right_at(self, g: Tensor, k: Tensor, n: Tensor) -> At:
        return At(self.right, (g * self.k + k) * self.n + n)

    def operands(self) -> list[tuple[Probe, At]]:
        left, right = Probe(self.batch, self.m, self.k), Probe(self.batch, self.k, self.n)
        return [(left, self.left_at(*left.coordinates)), (right, self.right_at(*right.coordinates))]

    def result_at(self, g: Tensor, m: Tensor, n: Tensor) -> At:
        return At(self.step.result, (g * self.m + m) * self.n + n)


def factors_of(step: Step) -> Factors | None:
    if step.name not in PRODUCTS or not step.matrix_flops or step.result.dtype.is_complex:
        return None
    left, right = (step.args[position] for position in PRODUCTS[step.name])
    addend = step.args[0] if PRODUCTS[step.name][0] and step.kwargs.get("beta", 1) else None
    m, n = math.prod(left.shape[-2:-1]), right.shape[-1] if right.shape[1:] else 1
    return Factors(step, left, right, addend, math.prod(left.shape[:-2]), m, left.shape[-1], n)


def is_wide(step: Step) -> bool:
    """Returns whether it runs in a wider precision than the floor assumes."""
    return step.runs_in != step.precision


def running_dtype(precision: str) -> torch.dtype:
    """Returns the dtype in which a plain call has that precision. bf16 holds eight bits exactly."""
    return torch_dtype({"tf32": "fp32", "fp8": "bf16", "int8": "bf16"}.get(precision, precision))
