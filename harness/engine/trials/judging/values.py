"""New values for each call of a candidate, and a way to tell whether it has changed them."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from harness.core.spec import Spec
from harness.engine.checking.draws import secret_seed
from harness.engine.checking.inputs import SeededInputs
from harness.engine.internals import tree_map_only
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, data_in, models_in, storage_as

_PIECE = 2**22
# For each dtype: an integer of its width, and the bits that the next narrower one drops.
_DROPPED = {
    torch.float64: (torch.int64, 29),
    torch.float32: (torch.int32, 13),
    torch.float16: (torch.int16, 3),
    torch.bfloat16: (torch.int16, 4),
}


class Checksums:
    """Sums tensors under secret weights, which shows a change without the memory for a copy."""

    def __init__(self) -> None:
        self._weights: dict[torch.device, torch.Tensor] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return [self._of(storage_as(each, torch.uint8)) for each in tensors]

    def _of(self, data: torch.Tensor) -> int:
        if not len(data):
            return 0
        if data.device not in self._weights:
            generator = torch.Generator(data.device).manual_seed(secret_seed())
            weights = torch.empty(_PIECE, dtype=torch.int64, device=data.device)
            self._weights[data.device] = weights.random_(generator=generator).bitwise_or_(1)
        weights, whole = self._weights[data.device], len(data) // 8 * 8
        pieces = [*data[:whole].view(torch.int64).split(_PIECE), data[whole:]]
        sums = torch.stack([(piece * weights[: len(piece)]).sum() for piece in pieces])
        return hash(tuple(sums.tolist()))


class Values:
    """Makes the inputs for any seed. A model keeps the weights of the run's own seed."""

    def __init__(self, task: Task, spec: Spec, device: torch.device, checksums: Checksums) -> None:
        self._task, self._spec, self._device = task, spec, device
        self.models: list[torch.nn.Module] = []
        self.rescales = False  # where a new seed is not enough to outdate an answer
        first = self.for_seed(spec.request.seed).fresh()
        self.models, sums = models_in(first), checksums.of(data_in(first))
        del first
        self.rescales = sums == checksums.of(data_in(self.for_seed(secret_seed()).fresh()))

    def for_seed(self, seed: int, *changes: Callable[[Inputs], None]) -> SeededInputs:
        """Returns the inputs of this seed. Each of `changes` then works on them in place."""

        def make_inputs(**arguments: Any) -> Inputs:
            made = self._task.make_inputs(**arguments)
            if self.models:
                kept = iter(self.models)
                made = tree_map_only(torch.nn.Module, lambda _: next(kept), made)
            inputs = tuple(made) if isinstance(made, tuple | list) else (made,)
            for piece in _floating_pieces(inputs) if self.rescales else ():
                piece.mul_(random.Random(seed).uniform(0.5, 1))
            for change in changes:
                change(inputs)
            return inputs

        spec = self._spec
        return SeededInputs(
            dataclasses.replace(self._task, make_inputs=make_inputs),
            dataclasses.replace(spec, request=dataclasses.replace(spec.request, seed=seed)),
            self._device,
        )


def bias_rounding(inputs: Inputs) -> None:
    """Makes rounding to a narrower type lose the same share of every value.

    Over a long sum of positive values, ordinary rounding errors cancel, and would hide a product
    that was done in TF32 or fp16. Values that are exact in the narrower type stay as they are.
    """
    for values in _floating_pieces(inputs):
        integer, dropped = _DROPPED[values.dtype]
        bits, low = values.view(integer), 2**dropped - 1
        bits.copy_(torch.where(bits & low != 0, bits & ~low | low >> 1, bits))


def _floating_pieces(inputs: Any) -> Iterator[torch.Tensor]:
    tensors = {each.untyped_storage().data_ptr(): each for each in data_in(inputs)}
    for tensor in tensors.values():
        if tensor.dtype in _DROPPED:
            yield from storage_as(tensor, tensor.dtype).split(_PIECE)
