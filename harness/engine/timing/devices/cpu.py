"""The CPU as a device."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core.device import CORE_VARIABLE, DeviceInfo
from harness.engine.timing.devices import flush_buffer
from harness.engine.timing.turns import Turns
from harness.system.host import memory_bytes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Cpu:
    torch_device = torch.device("cpu")

    def __init__(self) -> None:
        self.turns = Turns()
        # Keep freed memory, as the GPU's allocator does. Otherwise every call would be timed
        # mostly on the page faults of its fresh output.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    def info(self) -> DeviceInfo:
        model = re.search(r"model name\s*: (.+)", _read("/proc/cpuinfo"))
        name = model[1] if model else f"{platform.machine()} CPU"
        threads = torch.get_num_threads()
        identity = f"{platform.node()} {name} {threads} threads"
        if core := os.environ.get(CORE_VARIABLE):
            identity += f" on core {core}"
        return DeviceInfo(
            kind="cpu",
            name=name,
            identity=identity,
            memory_bytes=memory_bytes(),
            cache_bytes=_cache_bytes(),
            processors=threads,
            precisions=("fp64", "fp32", "bf16", "fp16", "int8"),
            architecture=platform.machine(),
        )

    def versions(self) -> dict[str, str]:
        return {}

    def synchronize(self) -> None:
        pass

    @functools.cached_property
    def _flush_buffer(self) -> torch.Tensor:
        return flush_buffer(_cache_bytes(), self.torch_device)

    def flush_cache(self) -> None:
        self._flush_buffer.sum()

    def release_memory(self) -> None:
        pass

    def state(self, own_processes: int = 1) -> None:
        return None

    def elapsed_us(self, call: Callable[[], Any]) -> float:
        start = time.perf_counter_ns()
        call()
        return (time.perf_counter_ns() - start) / 1e3

    def bandwidth_kernels(self) -> dict[str, tuple[int, list[Callable[[], Any]]]]:
        source = flush_buffer(_cache_bytes(), self.torch_device)
        target = torch.ones_like(source)
        # A core reads faster from two places at once than from one.
        halves = source.chunk(2)
        return {
            "read": (source.nbytes, [source.sum, lambda: torch.dot(*halves)]),
            "write": (target.nbytes, [lambda: target.fill_(2)]),
            "copy": (2 * source.nbytes, [lambda: target.copy_(source)]),
        }


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cache_bytes() -> int:
    sizes = map(_read, Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return 1024 * max((int(size[:-1]) for size in sizes if size.endswith("K")), default=0)
