"""Passes tensors between the judge and the candidate's process. On a GPU, nothing is copied."""

from dataclasses import dataclass

import torch

from harness.engine.trials.judging.shared_memory import Block, cpu_block, gpu_block, opened


@dataclass(frozen=True)
class Shared:
    """A tensor, as the other process can open it."""

    handle: str  # empty for a tensor without elements
    offset: int  # of its storage in the block, in bytes
    size: int
    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int  # in its storage, in elements


class SharedTensors:
    """Offers and opens tensors in rounds, each of which serves one call of the candidate."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own: dict[str, Block] = {}
        self._copies: dict[int, Block] = {}  # this round's, by the address of the original
        self._spare: list[Block] = []
        self._borrowed: dict[str, tuple[Block, int]] = {}  # with the round of their last use
        self._round = 0

    def next_round(self) -> None:
        self._round += 1
        self._own, self._spare, self._copies = {}, list(self._copies.values()), {}
        # Opening takes time, and an allocator often alternates between two blocks.
        self._borrowed = {k: v for k, v in self._borrowed.items() if self._round - v[1] <= 2}

    def offer(self, tensor: torch.Tensor) -> Shared:
        """Describes a tensor for the other process. It must stay alive while that one uses it."""
        storage, handle, offset = tensor.untyped_storage(), "", 0
        if tensor.numel():
            block = self._borrowed_block(tensor)
            if block is None and tensor.is_cuda:
                block = gpu_block(storage.data_ptr(), tensor.device)
                self._own[block.handle] = block
            if block is None:
                handle = self._copy_of(storage).handle
            else:
                handle, offset = block.handle, storage.data_ptr() - block.address
        form = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride()
        start = int(tensor.storage_offset())
        return Shared(handle, offset, storage.nbytes(), tensor.device.type, *form, start)

    def open(self, shared: Shared) -> torch.Tensor:
        """Returns a tensor that either side has offered in this round."""
        dtype = getattr(torch, shared.dtype)
        if not shared.handle:
            if all(shared.shape):
                raise ValueError("a tensor has no memory")
            return torch.empty(shared.shape, dtype=dtype, device=shared.device)
        block = self._own.get(shared.handle)
        if block is None:
            known = self._borrowed.get(shared.handle)
            block = known[0] if known else opened(shared.handle, self._device)
            self._borrowed[shared.handle] = block, self._round
        storage = block.storage(shared.offset, shared.size)
        empty = torch.empty(0, dtype=dtype, device=block.device)
        return empty.set_(storage, shared.start, shared.shape, shared.strides)

    def is_borrowed(self, tensor: torch.Tensor) -> bool:
        return self._borrowed_block(tensor) is not None

    def _borrowed_block(self, tensor: torch.Tensor) -> Block | None:
        address = tensor.untyped_storage().data_ptr()
        blocks = (block for block, _ in self._borrowed.values())
        return next((each for each in blocks if 0 <= address - each.address < each.size), None)

    def _copy_of(self, storage: torch.UntypedStorage) -> Block:
        if storage.data_ptr() not in self._copies:
            size = storage.nbytes()
            # Its pages are mapped on both sides already, so no call is timed on page faults.
            if block := next((each for each in self._spare if each.size == size), None):
                self._spare.remove(block)
            block = self._copies[storage.data_ptr()] = block or cpu_block(size)
            self._own[block.handle] = block
            block.storage(0, size).copy_(storage)
        return self._copies[storage.data_ptr()]
