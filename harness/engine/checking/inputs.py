"""A task's inputs, made again from the seed whenever a call has written to them."""

import torch

from harness.core.spec import Spec
from harness.engine.internals import dense_parts, write_count
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, map_tensors, storage_as, tensors_in


class SeededInputs:
    def __init__(self, task: Task, spec: Spec, device: torch.device) -> None:
        self._task, self._spec, self.device = task, spec, device
        self.seed = spec.request.seed
        self._inputs: Inputs | None = None
        self._states: list[object] = []

    def fresh(self, draw: int | None = None) -> Inputs:
        """Returns the inputs as they were made, and seeds torch for the call that follows.

        The seed is `draw`, or else the same every time.
        """
        if self._inputs is None or self._states != states_of(tensors_in(self._inputs)):
            self._inputs = None  # frees the old ones first
            spec = self._spec
            made = self._task.inputs(spec.shape, spec.dtype, self.device, self.seed)
            placed = all(each.device == self.device for each in tensors_in(made))
            self._inputs = made if placed else map_tensors(lambda each: each.to(self.device), made)
            self._states = states_of(tensors_in(self._inputs))
        assert self._inputs is not None
        torch.manual_seed(self.seed if draw is None else draw)
        return self._inputs

    def discard(self) -> None:
        """Forgets the inputs, after a kernel that could have hidden its writes from a sum."""
        self._inputs = None


def states_of(tensors: list[torch.Tensor]) -> list[object]:
    """Returns a fingerprint of each tensor, which changes when it is written to.

    Torch's own count of writes is not enough, since it misses those of Triton or CUDA code.
    """
    return [(write_count(each), *map(_sums, dense_parts(each))) for each in tensors]


def _sums(tensor: torch.Tensor) -> tuple[int, list[int]]:
    data = storage_as(tensor, torch.uint8)
    whole = len(data) // 8 * 8
    return int(data[:whole].view(torch.int64).sum()), data[whole:].tolist()
