"""A matrix product. One of widened or dequantised tensors can run in their own precision."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.obstacles import Unserved
from harness.engine.graph.patterns._protocol import Pattern, Random
from harness.engine.graph.patterns.product.narrow import write_narrow
from harness.engine.graph.patterns.product.quantised import write_quantised
from harness.engine.graph.products import EIGHT_BIT, Factors, factors_of, is_wide, running_dtype
from harness.engine.graph.steps import Graph, Step
from harness.engine.graph.tracing import in_input
from harness.engine.internals import int_mm, scaled_mm
from harness.engine.tensors import torch_dtype

ORDER = 90
NARROW = "products"  # the family of a widened product, and its one option
_ON_GPU, _ON_CPU = ("scaled_mm", "fast_accum", "tensorwise", "int_mm"), ("tensorwise", "int_mm")
_ALIGNMENT = 16


def find(graph: Graph, steps: list[Step]) -> list[Pattern]:
    return products_among(steps)


def products_among(steps: Iterable[Step]) -> list[Pattern]:
    return [
        _Quantised(each)
        if is_wide(each.step) and each.step.precision in EIGHT_BIT
        else _Product(each)
        for each in filter(None, map(factors_of, steps))
    ]


class _Product(Pattern):
    def __init__(self, factors: Factors) -> None:
        self.kind, self.steps = f"{factors.step.precision} product", [factors.step]
        self._factors = factors

    @property
    def family(self) -> str:
        return NARROW

    @property
    def region(self) -> None:
        return None  # how much of an epilogue it gets depends on its neighbours

    def options(self, device: torch.device) -> tuple[str, ...]:
        return (NARROW,)

    def write(self, program: Program, option: str, in_fp32: bool) -> None:
        if not is_wide(self._factors.step):
            raise Unserved("it runs in its inputs' precision already")
        write_narrow(program, self._factors, in_fp32)

    def write_one_call(self, program: Program) -> str:
        write_narrow(program, self._factors, in_fp32=False)
        left, right = (in_input(program.graph, *each, 2) for each in self._factors.operands())
        if len(program.graph.inputs) == 3:
            return f"linear(x, weight{'.mT' if right[1] == -1 else ''}, bias)"
        names = ("b", "a") if left[0] > right[0] else ("a", "b" if left[0] < right[0] else "a")
        turned = ["" if dim == -1 else ".mT" for _, dim in (left, right)]
        return f"{names[0]}{turned[0]} @ {names[1]}{turned[1]}"

    def stand_in(self, random: Random) -> list[Callable[[], Any]]:
        return [plain_product(self._factors, self._factors.batch, self._factors.m, random)]


class _Quantised(_Product):
    keeps_eight_bits = True

    @property
    def family(self) -> str:
        return "quantised"

    @property
    def parts(self) -> list[Pattern]:
        return [_Product(self._factors)]

    def options(self, device: torch.device) -> tuple[str, ...]:
        return _ON_GPU if device.type == "cuda" else _ON_CPU

    def write(self, program: Program, option: str, in_fp32: bool) -> None:
        write_quantised(program, self._factors, option, in_fp32)


def plain_product(factors: Factors, batch: int, rows: int, random: Random) -> Callable[[], Any]:
    """Returns a library call with the product's precision and weights, on this many rows."""
    precision, (k, n) = factors.step.precision, (factors.k, factors.n)
    if precision not in EIGHT_BIT:
        dtype = running_dtype(precision)
        a, b = random("a", dtype, batch, rows, k), random("b", dtype, batch, n, k)
        return functools.partial(torch.bmm, a, b.mT)
    dtype = torch_dtype(precision)
    m, k, n = (_ALIGNMENT * max(2, math.ceil(e / _ALIGNMENT)) for e in (rows, k, n * batch))
    a, b = random("a", dtype, m, k), random("b", dtype, n, k).mT
    if precision == "int8":
        return functools.partial(int_mm, a, b)
    one = torch.ones((), device=a.device)
    return functools.partial(scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)
