"""The devices that work can be timed on."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from harness.core.device import DeviceInfo
from harness.core.measurement import DeviceState
from harness.engine.timing.turns import Turns


class Device(Protocol):
    torch_device: torch.device
    turns: Turns

    def info(self) -> DeviceInfo: ...

    def versions(self) -> dict[str, str]:
        """Returns the versions of the runtime and the driver."""

    def synchronize(self) -> None:
        """Waits for all streams. Raises if the device has faulted."""

    def flush_cache(self) -> None:
        """Evicts the last-level cache by reading, which unlike writing leaves no dirty lines."""

    def release_memory(self) -> None: ...

    def state(self, own_processes: int = 1) -> DeviceState | None: ...

    def elapsed_us(self, call: Callable[[], Any]) -> float:
        """Runs `call` between two readings of the device's own clock."""

    def bandwidth_kernels(self) -> dict[str, tuple[int, list[Callable[[], Any]]]]:
        """Returns for read, write and copy the bytes moved, and several calls that move them."""


def open_device(kind: str) -> Device:
    """Returns the device of this kind: "cuda", "cpu", or "auto" for the better of those present."""
    if kind == "cuda" or (kind == "auto" and torch.cuda.is_available()):
        from harness.engine.timing.devices.cuda import Cuda

        return Cuda()
    from harness.engine.timing.devices.cpu import Cpu

    return Cpu()


def flush_buffer(cache_bytes: int, device: torch.device) -> torch.Tensor:
    # Caches do not evict strictly in order, and some are larger than the driver says.
    return torch.ones(max(2**28, 2 * cache_bytes) // 4, dtype=torch.float32, device=device)
