"""A task's inputs, made again from the seed whenever a call has written to them."""

import torch

from harness.core.spec import Spec
from harness.engine.internals import write_count
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, map_tensors, tensors_in


class SeededInputs:
    def __init__(self, task: Task, spec: Spec, device: torch.device) -> None:
        self._task, self._spec, self._device = task, spec, device
        self._inputs: Inputs | None = None
        self._versions: list[int] = []

    def fresh(self) -> Inputs:
        if self._inputs is None or self._versions != self._current_versions():
            self._inputs = None  # frees the old ones first
            spec = self._spec
            made = self._task.inputs(spec.shape, spec.dtype, self._device, spec.request.seed)
            placed = all(each.device == self._device for each in tensors_in(made))
            self._inputs = made if placed else map_tensors(lambda each: each.to(self._device), made)
            self._versions = self._current_versions()
        assert self._inputs is not None
        # A reference that draws random numbers then draws the same ones on every checked call.
        torch.manual_seed(self._spec.request.seed)
        return self._inputs

    def discard(self) -> None:
        """For after a call whose writes torch cannot count."""
        self._inputs = None

    def _current_versions(self) -> list[int]:
        return [write_count(tensor) for tensor in tensors_in(self._inputs)]
