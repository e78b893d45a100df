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

_LAZY_PEER_ACCESS = 1
_Pointer, _Size = ctypes.c_uint64, ctypes.c_size_t


@dataclass(eq=False)
class Region:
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
        make: Any = torch._C._construct_storage_from_data_pointer
        storage: torch.UntypedStorage = make(self.address + offset, self.device, size)
        return storage


def host_region(size: int) -> Region:
    fd = os.memfd_create("tensor")
    os.ftruncate(fd, size)
    region = _mapped(f"{os.getpid()}/fd/{fd} {uuid.uuid4().hex}", fd)
    weakref.finalize(region, os.close, fd)
    return region


def gpu_region(address: int, device: torch.device) -> Region:
    """The allocation around an address. Raises RuntimeError if it cannot be shared."""
    base, size = _extent(address)
    handle = _Handle()
    _call("IpcGetMemHandle", ctypes.byref(handle), _Pointer(base))
    return Region(bytes(handle).hex(), base, size, device)


def opened(handle: str, device: torch.device) -> Region:
    """The other process's region."""
    if file := re.fullmatch(r"(\d+/fd/\d+) \w+", handle):
        with open(f"/proc/{file[1]}", "r+b") as memory:  # noqa: PTH123
            return _mapped(handle, memory.fileno())
    address = _Pointer()
    theirs = _Handle.from_buffer_copy(bytes.fromhex(handle))
    _call("IpcOpenMemHandle", ctypes.byref(address), theirs, _LAZY_PEER_ACCESS)
    region = Region(handle, address.value, _extent(address.value)[1], device)
    weakref.finalize(region, _function("IpcCloseMemHandle"), address)
    return region


def use_shareable_memory() -> None:
    """Torch's expandable segments have no such handles. Call it before the GPU is used."""
    settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get(
        "PYTORCH_CUDA_ALLOC_CONF", ""
    )
    if "expandable_segments" in settings:
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")


def _mapped(handle: str, fd: int) -> Region:
    memory = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    return Region(handle, address, len(memory), torch.device("cpu"), memory)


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
