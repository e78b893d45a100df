"""Finds the least growth of one dimension that makes a task large enough to benchmark."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from harness.core.sizing import Growth
from harness.core.tiers import OK_FROM_US

# From a shape to its floor in µs and the bytes of its tensors. Raises if the shape is not valid.
Measure = Callable[[dict[str, Any]], tuple[float, int]]

# Smaller numbers are mostly strides, windows and axes, which are not sizes to grow.
_LEAST_SIZE = 16
_MOST_STEPS = 12
# Recording this many operators takes about a second.
_MOST_RECORDED = 3000


def sparing_loops(
    shape: dict[str, Any], count: Callable[[dict[str, Any]], tuple[float, int, int]]
) -> Measure:
    """Returns a Measure that extrapolates along a dimension that Python loops over.

    `count` is like a Measure, but also returns the number of steps.
    """

    @functools.cache
    def scaled(dim: str, factor: int) -> tuple[float, int, int]:
        return count(shape | {dim: shape[dim] * factor}) if dim else count(shape)

    def measure(grown: dict[str, Any]) -> tuple[float, int]:
        dim = next((dim for dim in shape if grown[dim] != shape[dim]), "")
        factor, once = grown[dim] / shape[dim] if dim else 1, scaled("", 1)
        if once[2] * factor > _MOST_RECORDED and factor > 2:
            twice = scaled(dim, 2)
            line = [a + (b - a) * (factor - 1) for a, b in zip(once, twice, strict=True)]
            if twice[2] > once[2] and line[2] > _MOST_RECORDED:
                return line[0], round(line[1])
        return count(grown)[:2]

    return measure


def least_growth(shape: dict[str, Any], floor_us: float, measure: Measure) -> Growth | None:
    """Returns the growth of the dimension that needs the smallest factor, the first of equals."""
    whole = [dim for dim, size in shape.items() if type(size) is int and size > 0]
    sizes = [dim for dim in whole if shape[dim] >= _LEAST_SIZE or dim.lower().startswith("b")]
    factor = math.ceil(OK_FROM_US / floor_us)
    probes = {}
    for dim in sizes or whole:
        with contextlib.suppress(Exception):
            probes[dim] = Growth(
                dim, shape[dim] * factor, *measure(shape | {dim: shape[dim] * factor})
            )
    best = max(probes.values(), key=lambda probe: round(probe.floor_us / floor_us, 2), default=None)
    if best is None or best.floor_us <= floor_us:
        return None
    return _narrowed(Growth(best.dim, shape[best.dim], floor_us, 0), best, shape, measure)


def _narrowed(low: Growth, last: Growth, shape: dict[str, Any], measure: Measure) -> Growth | None:
    """Returns the least sufficient size, by interpolating from `low` and `last`.

    For work that is linear in the size, that takes one or two tries.
    """
    dim, step, before = low.dim, 1, low
    high = None
    for _ in range(_MOST_STEPS):
        if last.floor_us >= OK_FROM_US:
            high = last
        else:
            low = last
        if high and high.size - low.size <= step:
            break
        slope = (last.floor_us - before.floor_us) / (last.size - before.size)
        guess = last.size + (OK_FROM_US - last.floor_us) / slope if slope > 0 else 2 * last.size
        size = max(low.size + step, step * math.ceil(guess / step))
        size = min(size, high.size - step) if high else size
        try:
            before, last = last, Growth(dim, size, *measure(shape | {dim: size}))
        except Exception:
            if step == shape[dim]:
                break
            step = shape[dim]  # it has to divide by something, as its own size does
    return last if last.floor_us >= OK_FROM_US else high
