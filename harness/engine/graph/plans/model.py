"""A model of time, by which one order of the same algebra is preferred to another.

It is of a nominal card, since a task's work must not depend on where it runs. Only its ratios
matter. It knows that a compiler fuses light steps, and nothing of launches.
"""

import math
import re
from dataclasses import dataclass

from harness.core.work import Work
from harness.engine.graph.costs import Costs
from harness.engine.graph.operators import GATHERS
from harness.engine.graph.patterns import Pattern
from harness.engine.graph.products import factors_of
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import copied_operand, scalar_factor, scales_channels
from harness.engine.tensors import torch_dtype

# FLOPs and bytes in a microsecond.
_MATRIX = {"bf16": 7e8, "fp16": 7e8, "fp8": 14e8, "int8": 14e8, "tf32": 3.5e8}
_PLAIN_PEAK, _FUSED_VECTOR, _BANDWIDTH = 5e7, 1.5e7, 3e6
# The share of the peak that a convolution in groups reaches, and what an atomic addition costs.
_IN_GROUPS, ATOMIC_BYTES = 0.4, 8
_LIGHT = ("repeat", "cat", "stack", "constant_pad_nd", "tril", "triu", "arange", "im2col", "eye")
_DECOMPOSED = re.compile(r"avg_pool|softmax|layer_norm|rms_norm")
_REDUCTIONS = (
    "sum",
    "mean",
    "amax",
    "amin",
    "max",
    "min",
    "argmax",
    "argmin",
    "linalg_vector_norm",
)
# So many times slower than their traffic are a running sum, a batch of dot products as a matrix
# product, and a batch of matrices times vectors.
_SCAN, _DOTS, _VECTORS = 4, 8, 1.5


@dataclass(frozen=True)
class Model:
    bytes_per_us: float = _BANDWIDTH

    def moving_us(self, amount: float) -> float:
        return amount / self.bytes_per_us

    def vector_us(self, flops: float) -> float:
        return flops / _FUSED_VECTOR

    def product_us(self, flops: float, precision: str, moved: float, groups: int = 1) -> float:
        peak = _MATRIX.get(precision, _PLAIN_PEAK) * (1 if groups == 1 else _IN_GROUPS)
        return max(flops / peak, self.moving_us(moved))

    def steps_us(self, graph: Graph, patterns: list[Pattern], costs: Costs) -> dict[Step, float]:
        """Returns the time of each live step. A slow pattern is taken to be its one call."""
        calls = {step: each for each in patterns if each.is_slow for step in each.steps}

        def is_fused(maker: Step | None, reader: Step) -> bool:
            if maker is None:
                return False
            if reader in calls and reader.name != "convolution":
                is_within = maker in calls and (reader.is_backward or calls[maker] is calls[reader])
                if is_within or _is_looked_through(maker):
                    return True
            is_narrowed = copied_operand(maker) is not None and maker.name == "_to_copy"
            return _is_light(maker) and (can_fuse(reader) or is_narrowed)

        times = {}
        for step in graph.live_steps():
            reads = {(e.buffer, e.region): e for e in step.reads if not is_fused(e.source, step)}
            moved = sum(held_bytes(e) * costs.share_of(e) for e in reads.values())
            for view in step.writes:
                readers = graph.readers_of(view)
                if graph.returns(view) or not all(is_fused(step, each) for each in readers):
                    moved += held_bytes(view) * step.write_share
            cost, moved = costs[step], moved * (1 if step in calls else _slowness(step))
            if cost.matrix_flops:
                groups = step.args[-1] if step.name == "convolution" else 1
                times[step] = self.product_us(cost.matrix_flops, step.precision, moved, groups)
            else:
                times[step] = self.vector_us(cost.vector_flops) + self.moving_us(moved)
        return times


BY_TIME = Model()
# Intermediate results need not go through memory at the floor, so traffic only breaks ties.
BY_FLOPS = Model(bytes_per_us=32 * _BANDWIDTH)


def width_of(precision: str | None) -> int:
    return torch_dtype("fp32" if precision in (None, "tf32") else str(precision)).itemsize


def held_bytes(view: View) -> float:
    """Returns its bytes, in the narrowest type that holds its information."""
    own = view.dtype.itemsize
    return view.value.distinct * (min(own, width_of(view.buffer.precision)) or own)


def _slowness(step: Step) -> float:
    factors = factors_of(step)
    if factors and factors.batch > 1 and 1 in (factors.m, factors.n):
        return _DOTS if factors.m == factors.n else _VECTORS
    return _SCAN if step.name == "cumsum" else 1


def _is_looked_through(step: Step) -> bool:
    """Returns whether a pattern's call takes what this step was given, and does without it."""
    return bool(copied_operand(step, narrows=True) or scalar_factor(step)) or step.name == "repeat"


def _is_light(step: Step) -> bool:
    return (
        step.elementwise
        or step.fill is not None
        or step.name in (*_LIGHT, *GATHERS)
        or scales_channels(step)
    )


def can_fuse(step: Step) -> bool:
    """Returns whether a compiler works out its light operands as it goes, and stores none."""
    return _is_light(step) or step.name in _REDUCTIONS or bool(_DECOMPOSED.search(step.name))


def floor_parts_us(work: Work) -> tuple[float, float]:
    """Returns the compute floor and the memory floor of some work on the nominal card."""
    matrix = math.fsum(n / _MATRIX.get(name, _PLAIN_PEAK) for name, n in work.matrix_flops.items())
    return max(matrix, work.vector_flops / _PLAIN_PEAK), work.bytes / _BANDWIDTH
