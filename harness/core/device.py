"""A device and the software that drives it, as a worker sees them."""

from dataclasses import dataclass, field

# Set for workers whose caller has opened the GPU too, and only waits for them.
IDLE_CALLER = "HEADROOM_IDLE_CALLER"
# Pins a worker to one core, which then counts as a device of its own.
CORE_VARIABLE = "HEADROOM_HARNESS_CORE"
# A file in each environment that the harness has built. It holds the date.
BUILT_MARK = "built-on"


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # "cuda", which includes ROCm, or "cpu"
    name: str
    identity: str  # the physical device
    memory_bytes: int
    cache_bytes: int
    processors: int  # SMs, or CPU threads
    precisions: tuple[str, ...]
    architecture: str
    shared_bytes: int | None = None  # the most that a block can opt in to


@dataclass(frozen=True)
class Platform:
    device: DeviceInfo
    versions: dict[str, str] = field(default_factory=dict)  # python, torch, triton, cuda, driver
    # In an environment that the harness built: its date, and the version of all that it installed.
    built_on: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
