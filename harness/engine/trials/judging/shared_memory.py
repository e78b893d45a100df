"""Blocks of memory that two processes can both map: a GPU's allocations, or files in memory."""

import ctypes
import functools
import mmap
import os
import re
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.internals import configure_allocator, storage_at

_LAZY_PEER_ACCESS = 1
_CLOSE_ON_EXEC = 1
_Pointer, _Size = ctypes.c_uint64, ctypes.c_size_t


@dataclass(eq=False)
class Block:
    handle: str  # with which the other process opens it
    address: int
    size: int
    device: torch.device
    memory: mmap.mmap | None = None

    def storage(self, offset: int, size: int) -> torch.UntypedStorage:
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError("a tensor lies outside its memory")
        if self.memory is not None:
            return torch.frombuffer(
                self.memory, dtype=torch.uint8, count=size, offset=offset
            ).untyped_storage()
        storage: torch.UntypedStorage = storage_at(self.address + offset, self.device, size)
        return storage


def cpu_block(size: int) -> Block:
    # Conda's builds of Python lack os.memfd_create.
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"tensor", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, size)
    block = _mapped(f"{os.getpid()}/fd/{fd} {uuid.uuid4().hex}", fd)
    weakref.finalize(block, os.close, fd)
    return block


def gpu_block(address: int, device: torch.device) -> Block:
    """Returns the allocation around an address. Raises RuntimeError if it cannot be shared."""
    base, size = _extent(address)
    handle = _Handle()
    _call("IpcGetMemHandle", ctypes.byref(handle), _Pointer(base))
    return Block(bytes(handle).hex(), base, size, device)


def opened(handle: str, device: torch.device) -> Block:
    """Maps the other process's block into this one, and returns it."""
    if file := re.fullmatch(r"(\d+/fd/\d+) \w+", handle):
        with open(f"/proc/{file[1]}", "r+b") as memory:  # noqa: PTH123
            return _mapped(handle, memory.fileno())
    address = _Pointer()
    theirs = _Handle.from_buffer_copy(bytes.fromhex(handle))
    _call("IpcOpenMemHandle", ctypes.byref(address), theirs, _LAZY_PEER_ACCESS)
    block = Block(handle, address.value, _extent(address.value)[1], device)
    weakref.finalize(block, _function("IpcCloseMemHandle"), address)
    return block


def use_shareable_memory() -> None:
    """Turns off torch's expandable segments, which cannot be shared between processes.

    Call it before the GPU is used.
    """
    settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get(
        "PYTORCH_CUDA_ALLOC_CONF", ""
    )
    if "expandable_segments" in settings:
        configure_allocator("expandable_segments:False")


def _mapped(handle: str, fd: int) -> Block:
    memory = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    return Block(handle, address, len(memory), torch.device("cpu"), memory)


# Torch's own sharing leaves files in /dev/shm when a process is killed, as workers are.
class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def _extent(address: int) -> tuple[int, int]:
    base, size = _Pointer(), _Size()
    _call("MemGetAddressRange", ctypes.byref(base), ctypes.byref(size), _Pointer(address))
    return base.value, size.value


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        raise RuntimeError(f"GPU memory cannot be shared between processes: {name} gave {status}")


@functools.cache
def _function(name: str) -> Any:
    if torch.version.hip:
        return ctypes.CDLL("libamdhip64.so")[f"hip{name}"]
    driver = ctypes.CDLL("libcuda.so.1")
    return getattr(driver, f"cu{name}_v2", None) or driver[f"cu{name}"]
