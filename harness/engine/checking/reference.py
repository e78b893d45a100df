"""Runs a task's reference, slice by slice, as written and in a higher precision."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.internals import tree_leaves
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, map_tensors


@dataclass(frozen=True)
class Part:
    """Inputs whose answer is `output[index]`, for each output."""

    index: tuple[slice, ...]
    inputs: Inputs

    @property
    def origin(self) -> tuple[int, ...]:
        return tuple(each.start or 0 for each in self.index)


def parts_of(task: Task, inputs: Inputs) -> Iterator[Part]:
    if task.slices is None:
        yield Part((), inputs)
        return
    for index, part in task.slices(*inputs):
        yield Part(index if isinstance(index, tuple) else (index,), tuple(part))


def outputs_in(answer: Any) -> list[torch.Tensor]:
    """An answer's tensors and numbers, in order."""
    return [
        leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf)
        for leaf in tree_leaves(answer)
        if isinstance(leaf, torch.Tensor | int | float)
    ]


def widened(inputs: Inputs) -> Inputs:
    """The same values with more precision, for a reference that follows its inputs' dtype."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(torch.float32 if tensor.element_size() < 4 else torch.float64)

    wide: Inputs = map_tensors(widen, inputs)
    return wide
