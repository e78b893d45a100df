"""Reads clocks, throttling and neighbours from NVML, where it is present. Sets nothing."""

import os
import re
from pathlib import Path
from typing import Any

from harness.core.device import IDLE_CALLER
from harness.core.measurement import DeviceState

# NVML's reasons for a lowered clock, without the harmless ones such as idling.
_THROTTLING = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class Monitor:
    def __init__(self, uuid: str) -> None:
        self._nvml: Any = None
        try:
            import pynvml

            pynvml.nvmlInit()
            # By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            self._nvml = pynvml
        except Exception:  # not installed, not NVIDIA, or a MIG slice
            pass

    def driver(self) -> str | None:
        if self._nvml:
            return str(self._nvml.nvmlSystemGetDriverVersion())
        # The ceilings' cache key must not depend on whether this interpreter has NVML.
        path = Path("/proc/driver/nvidia/version")
        version = re.search(r"\b\d{3,}\.\d+(\.\d+)?", path.read_text()) if path.exists() else None
        return version[0] if version else None

    def state(self, own_processes: int) -> DeviceState | None:
        if not self._nvml:
            return None
        reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        # Counted, not compared by id: in a container, NVML gives the ids that they have outside.
        processes = self._ask("nvmlDeviceGetComputeRunningProcesses") or []
        return DeviceState(
            sm_mhz=self._ask("nvmlDeviceGetClockInfo", self._nvml.NVML_CLOCK_SM),
            memory_mhz=self._ask("nvmlDeviceGetClockInfo", self._nvml.NVML_CLOCK_MEM),
            throttling=tuple(name for bit, name in _THROTTLING.items() if reasons & bit),
            shared=len(processes) > own_processes + (IDLE_CALLER in os.environ),
        )

    def _ask(self, function: str, *arguments: Any) -> Any:
        try:
            return getattr(self._nvml, function)(self._handle, *arguments)
        except self._nvml.NVMLError:
            return None
