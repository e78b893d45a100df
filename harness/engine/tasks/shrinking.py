"""Finds a smaller shape of a task, which a CPU runs in a moment."""

import math
from typing import Any

from harness.core.spec import Spec
from harness.engine.tasks.sizing import Rules, size_task
from harness.engine.tasks.task import Task

_ENOUGH_BYTES, _ENOUGH_FLOPS = 2**22, 2e8
# A size is halved no further than this, so that no axis vanishes and changes what the task means.
_LEAST_SIZES = (16, 4)

Shape = dict[str, Any]


def reduced_shape(task: Task, spec: Spec) -> tuple[Shape, float]:
    """Returns a smaller shape, and how many times too large it still is: 1 or less if it fits."""
    dtype, rules = task.dtype and spec.dtype, Rules(tries_data=False, plans=False)

    def excess(shape: Shape) -> float:
        try:
            sized = size_task(task, shape, dtype, rules)
        except Exception:  # the task does not take this shape
            return math.inf
        bytes_over = (sized.tensor_bytes or math.inf) / _ENOUGH_BYTES
        return max(bytes_over, sized.work.flops / _ENOUGH_FLOPS)

    shape = spec.shape
    over = max(spec.tensor_bytes / _ENOUGH_BYTES, spec.reference_work.flops / _ENOUGH_FLOPS)
    for least in _LEAST_SIZES:
        while over > 1:
            sizes = sorted({n for n in _sizes(shape) if n >= 2 * least}, reverse=True)
            # All at once keeps their ratios, such as the channels in a group.
            tries = (_halved(shape, each) for each in [sizes, *([n] for n in sizes)])
            tried = ((each, excess(each)) for each in tries if each != shape)
            if not (smaller := next((each for each in tried if each[1] < over), None)):
                break
            shape, over = smaller
    return shape, over


def _sizes(shape: Shape) -> list[int]:
    every = (n for value in shape.values() for n in (value if isinstance(value, list) else [value]))
    return [n for n in every if type(n) is int]


def _halved(value: Any, sizes: list[int]) -> Any:
    if isinstance(value, dict):
        return {dim: _halved(each, sizes) for dim, each in value.items()}
    if isinstance(value, list):
        return [_halved(each, sizes) for each in value]
    return value // 2 if type(value) is int and value in sizes else value
