"""A GPU behind `torch.cuda`, which is also how torch offers ROCm."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from harness.core.device import DeviceInfo
from harness.core.measurement import DeviceState
from harness.engine.timing.devices import flush_buffer
from harness.engine.timing.devices.nvml import Monitor
from harness.engine.timing.turns import Turns

# The compute capability that brought tensor cores for each precision.
_SINCE = {"tf32": (8, 0), "bf16": (8, 0), "fp16": (0, 0), "fp8": (8, 9), "int8": (7, 5)}
# Shorter transfers lose a few percent to ramping up and down.
_BANDWIDTH_BYTES = 2**31


class Cuda:
    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        self._properties = torch.cuda.get_device_properties(self.torch_device)
        self._monitor = Monitor(str(self._properties.uuid))
        self.turns = Turns()

    def info(self) -> DeviceInfo:
        card = self._properties
        capability = card.major, card.minor
        offered = [name for name, since in _SINCE.items() if capability >= since]
        return DeviceInfo(
            kind="cuda",
            name=card.name,
            identity=str(card.uuid),
            memory_bytes=card.total_memory,
            cache_bytes=card.L2_cache_size,
            processors=card.multi_processor_count,
            precisions=("fp64", "fp32", *offered),
            architecture=card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}",
            shared_bytes=getattr(card, "shared_memory_per_block_optin", None),
        )

    def versions(self) -> dict[str, str]:
        runtime = f"hip {torch.version.hip}" if torch.version.hip else torch.version.cuda
        versions = {"cuda": runtime, "driver": self._monitor.driver()}
        return {name: version for name, version in versions.items() if version}

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    @functools.cached_property
    def _flush_buffer(self) -> torch.Tensor:
        # Torch reports AMD's L2, but there the last level is a 256 MB cache behind it.
        cache_bytes = 2**28 if torch.version.hip else self._properties.L2_cache_size
        return flush_buffer(cache_bytes, self.torch_device)

    def flush_cache(self) -> None:
        self._flush_buffer.sum()

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def state(self, own_processes: int = 1) -> DeviceState | None:
        return self._monitor.state(own_processes + self.turns.others)

    def elapsed_us(self, call: Callable[[], Any]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def bandwidth_kernels(self) -> dict[str, tuple[int, list[Callable[[], Any]]]]:
        free_bytes = torch.cuda.mem_get_info()[0]
        size = min(_BANDWIDTH_BYTES, free_bytes // 3 // 2**20 * 2**20)
        source = torch.randn(size // 4, dtype=torch.float32, device=self.torch_device)
        target = torch.empty_like(source)
        calls: dict[str, list[Callable[[], Any]]] = {
            "read": [source.sum],
            "write": [lambda: target.fill_(2)],
            "copy": [lambda: target.copy_(source)],
        }
        if importlib.util.find_spec("triton"):
            from harness.engine.timing.devices.bandwidth import triton_calls

            for name, more in triton_calls(source, target).items():
                calls[name] += more
        return {name: (size * (2 if name == "copy" else 1), each) for name, each in calls.items()}
