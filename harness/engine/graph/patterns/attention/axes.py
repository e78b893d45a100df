"""How a pattern's axes become those of a library call."""

import math
from collections.abc import Sequence

from harness.engine.graph.layouts import Digit, Layout, digits_of
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns.attention.visibility import Band


def digits_for(sizes: Sequence[int], layouts: list[Layout]) -> list[Digit]:
    """Returns the digits of the batch and of the rows."""
    batch, rows = (digits_of(axis, sizes[axis], layouts) for axis in (0, 1))
    if batch is None or rows is None:
        raise Mismatch("its heads are laid out irregularly")
    return batch + rows


def moving(digits: list[Digit], layouts: list[Layout]) -> list[Digit]:
    return [each for each in digits if any(map(each.stride_in, layouts))]


def size_of(digits: Sequence[Digit]) -> int:
    return math.prod(each.size for each in digits)


def longest_in(digits: list[Digit], layout: Layout) -> list[Digit]:
    """Returns the neighbouring digits that make the longest axis without a copy."""
    runs: list[list[Digit]] = []
    for each in digits:
        if runs and runs[-1][-1].stride_in(layout) == each.size * each.stride_in(layout):
            runs[-1].append(each)
        else:
            runs.append([each])
    return max(reversed(runs), key=size_of, default=[])


def window_of(band: Band | None, queries: int, keys: int) -> tuple[int | None, int | None]:
    """Returns how far a query sees to either side, if the last one stands at the last key."""
    if band is None:
        return None, None
    left = None if band.low <= 1 - queries else keys - queries - band.low
    return left, None if band.high >= keys - 1 else band.high - (keys - queries)
