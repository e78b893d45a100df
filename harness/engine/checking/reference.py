"""Runs a task's reference, slice by slice, as written and in a higher precision."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.checking.decisions import Decide, run_deciding
from harness.engine.checking.inputs import SeededInputs
from harness.engine.internals import tree_leaves
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, map_tensors
from harness.engine.tensors import OutputForm as OutputForm


@dataclass(frozen=True)
class Part:
    """Holds the inputs whose answer is `output[index]`, for each output."""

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


class Reference:
    def __init__(self, task: Task, inputs: SeededInputs) -> None:
        self.task, self._inputs = task, inputs

    def parts(self) -> Iterator[Part]:
        return parts_of(self.task, self._inputs.fresh())

    def answer(self, part: Part, wide: bool = False, decide: Decide | None = None) -> Any:
        inputs = part.inputs if self.task.slices else self._inputs.fresh()
        inputs = widened(inputs) if wide else inputs
        if decide:
            return run_deciding(self.task.reference, inputs, decide)
        return self.task.reference(*inputs)

    def drawn(self, seed: int | None, forms: list[OutputForm]) -> list[torch.Tensor]:
        """Returns the reference's whole outputs, with torch's random numbers from this seed."""
        inputs = self._inputs.fresh(seed)
        if self.task.slices is None:
            return outputs_in(self.task.reference(*inputs))
        whole = [torch.empty(shape, dtype=dtype, device=on) for shape, dtype, on in forms]
        for part in parts_of(self.task, inputs):
            own = outputs_in(self.task.reference(*part.inputs))
            for output, piece in zip(whole, own, strict=True):
                output[part.index] = piece
        return whole

    def uses_random_numbers(self) -> bool:
        part, device = next(self.parts()), self._inputs.device

        def state() -> list[list[int]]:
            own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
            return [each.tolist() for each in (torch.get_rng_state(), *own)]

        before = state()
        self.task.reference(*part.inputs)
        return state() != before


def outputs_in(answer: Any) -> list[torch.Tensor]:
    """Returns an answer's tensors and numbers in order, all as tensors."""
    return [
        leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf)
        for leaf in tree_leaves(answer)
        if isinstance(leaf, torch.Tensor | int | float)
    ]


def widened(inputs: Inputs) -> Inputs:
    """Returns the same values in a wider dtype, for a reference that follows its inputs' dtype."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(torch.float32 if tensor.element_size() < 4 else torch.float64)

    wide: Inputs = map_tensors(widen, inputs)
    return wide
