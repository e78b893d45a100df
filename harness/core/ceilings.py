"""The rates that a device reaches: measured, or from its datasheet."""

import hashlib
from dataclasses import dataclass, field

from harness.core.datasheets import unknown_peaks
from harness.core.request import Hardware
from harness.system.errors import BadInput

# Units are decimal throughout.
GIGA = 1e9
TERA = 1e12
US_PER_S = 1e6

# Raise this when a change to the calibration would move a ceiling.
CALIBRATION_VERSION = 1

# The bytes that the small copies move. A larger one runs at the bandwidth.
COPY_BYTES = (2**6, 2**13, 2**17, 2**20, 2**22, 2**24, 2**26)
# A datasheet's estimate of them: the shortest kernel, and this share of the bytes' time.
_LEAST_KERNEL_US, _SMALL_COPY_SHARE = 1.0, 0.8
# These have a special-function unit for every four fp32 lanes, and others one for every eight.
_RICH_IN_SPECIAL_UNITS = ("v100", "t4", "a100", "a30", "b300", "gb300", "mi")


@dataclass(frozen=True)
class Ceilings:
    name: str
    source: str  # "measured" or "datasheet"
    bytes_per_s: dict[str, float]  # "read", and where measured "write" and "copy"
    flops_per_s: dict[str, float]  # by precision
    link_bytes_per_s: float
    caveats: tuple[str, ...] = field(default=())  # what disturbed the calibration
    # On a GPU: the µs of the best copy by the bytes that it moves, and the rate of exponentials.
    copy_us: dict[str, float] = field(default_factory=dict)
    special_per_s: float | None = None

    @property
    def calibration(self) -> str:
        """An id that is equal for runs whose floors rest on the same figures."""
        if self.source == "datasheet":
            method, figures = self.source, self.bytes_per_s | self.flops_per_s
        else:
            # Peaks join a calibration as tasks first need them. Its bandwidths never change.
            method, figures = f"v{CALIBRATION_VERSION}", self.bytes_per_s
        return f"{method}-{hashlib.sha256(repr(sorted(figures.items())).encode()).hexdigest()[:8]}"

    def matrix_peak(self, precision: str) -> float:
        # A card without fp64 tensor cores multiplies matrices on its CUDA cores.
        return self._peak(precision, f"{precision}_vector")

    def vector_peak(self, precision: str) -> float:
        return self._peak(f"{precision}_vector", precision)

    def _peak(self, *keys: str) -> float:
        for key in keys:
            if key in self.flops_per_s:
                return self.flops_per_s[key]
        raise lacks_precision(self.name, keys[0].removesuffix("_vector"), self.precisions)

    @property
    def precisions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(key.removesuffix("_vector") for key in self.flops_per_s))


def lacks_precision(name: str, precision: str, offered: tuple[str, ...]) -> BadInput:
    if precision in unknown_peaks(name):
        return BadInput(
            f"the {precision} peak of {name} is not known, and this work needs it. Give it with "
            f"hardware.tflops.{precision}=TFLOPS, or measure the card with hardware=auto."
        )
    return BadInput(f"{name} has no {precision} peak. It has: {', '.join(offered)}.")


def from_datasheet(hardware: Hardware) -> Ceilings:
    assert hardware.memory_gbps is not None
    us_per_byte = _SMALL_COPY_SHARE * US_PER_S / (hardware.memory_gbps * GIGA)
    fp32_per_special = 8 if hardware.name.startswith(_RICH_IN_SPECIAL_UNITS) else 16
    return Ceilings(
        name=hardware.name,
        source="datasheet",
        bytes_per_s={"read": hardware.memory_gbps * GIGA},
        flops_per_s={precision: tflops * TERA for precision, tflops in hardware.tflops.items()},
        link_bytes_per_s=hardware.link_gbps * GIGA,
        copy_us={str(size): _LEAST_KERNEL_US + size * us_per_byte for size in COPY_BYTES},
        special_per_s=hardware.tflops.get("fp32", 0) * TERA / fp32_per_special or None,
    )
