"""The floor of some work under some ceilings, and what bounds it."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

from harness.core.ceilings import GIGA, TERA, US_PER_S, Ceilings
from harness.core.work import Work

# Compute floor over memory floor. Between the two, neither clearly bounds the task.
MEMORY_BOUND_BELOW = 0.8
COMPUTE_BOUND_ABOVE = 1.2
# Within this factor of a limit, little is left.
NEAR = 1.25
# A product that needs another's whole result waits at least this long for all SMs to meet.
STEP_US = 1.0
LEAST_CHAIN = 16
# A kernel can compute the other exponentials as polynomials, as FlashAttention 4 does.
_ON_THE_SPECIAL_UNIT = 0.75


@dataclass(frozen=True)
class Floor:
    compute_us: float
    memory_us: float
    link_us: float
    given_us: float | None = None
    # What the floor leaves out, and no kernel escapes.
    copy_us: float = 0
    special_us: float = 0
    serial_us: float = 0

    @property
    def reachable_us(self) -> float:
        return self.given_us or max(self.us, self.copy_us, self.special_us, self.serial_us)

    @property
    def why_unreachable(self) -> str | None:
        """Says what keeps every kernel well above the floor, if anything does."""
        reasons = {
            self.copy_us: "the best copy of so few bytes takes that long",
            self.special_us: "its exponentials and other special functions take that long",
            self.serial_us: f"its dependent steps take {STEP_US:g} µs each",
        }
        return reasons[self.reachable_us] if self.reachable_us > NEAR * self.us else None

    def in_view_of(self, time_us: float) -> "Floor":
        """Returns the floor without the estimates that a right kernel's time has disproved."""
        special_us, serial_us = (us * (us <= time_us) for us in (self.special_us, self.serial_us))
        return dataclasses.replace(self, special_us=special_us, serial_us=serial_us)

    @property
    def us(self) -> float:
        return self.given_us or max(self.compute_us, self.memory_us, self.link_us)

    @property
    def bound(self) -> str | None:
        if self.given_us:
            return None
        if self.link_us > max(self.compute_us, self.memory_us):
            return "link"
        if self.compute_us < MEMORY_BOUND_BELOW * self.memory_us:
            return "memory"
        if self.compute_us > COMPUTE_BOUND_ABOVE * self.memory_us:
            return "compute"
        return "balanced"


def floor_of(work: Work, ceilings: Ceilings) -> Floor:
    matrix_s = sum(
        flops / ceilings.matrix_peak(precision) for precision, flops in work.matrix_flops.items()
    )
    vector_s = work.vector_flops and work.vector_flops / ceilings.vector_peak(work.vector_precision)
    special = _ON_THE_SPECIAL_UNIT * work.special_functions
    is_chain = work.serial_steps >= LEAST_CHAIN
    return Floor(
        compute_us=max(matrix_s, vector_s) * US_PER_S,
        memory_us=work.bytes / ceilings.bytes_per_s["read"] * US_PER_S,
        link_us=work.link_bytes / ceilings.link_bytes_per_s * US_PER_S,
        given_us=work.floor_us,
        copy_us=_copy_us(work.bytes, ceilings),
        special_us=special / (ceilings.special_per_s or math.inf) * US_PER_S,
        serial_us=STEP_US * work.serial_steps if is_chain and ceilings.copy_us else 0,
    )


def _copy_us(moved: float, ceilings: Ceilings) -> float:
    """Interpolates between the small copies. Beyond them, it gives the last one's time."""
    points = sorted((float(size), us) for size, us in ceilings.copy_us.items())
    for (low, low_us), (high, high_us) in itertools.pairwise(points):
        if moved <= high:
            return low_us + (high_us - low_us) * max(0, moved - low) / (high - low)
    return points[-1][1] if points else 0


def roofline_metrics(work: Work, floor: Floor, time_us: float | None) -> dict[str, float]:
    """Returns the figures under their logged names. One that does not exist is left out."""
    metrics = {
        "floor_us": floor.us,
        "reachable_us": floor.reachable_us,
        "compute_floor_us": floor.compute_us,
        "memory_floor_us": floor.memory_us,
        "link_floor_us": floor.link_us,
        "flops": work.flops,
        "bytes": work.bytes,
        "intensity": work.intensity,
    }
    if time_us:
        metrics |= {
            "time_us": time_us,
            "headroom": time_us / floor.us,
            "tflops": work.flops / time_us * US_PER_S / TERA,
            "gbps": work.bytes / time_us * US_PER_S / GIGA,
            "compute_pct": 100 * floor.compute_us / time_us,
            "memory_pct": 100 * floor.memory_us / time_us,
        }
    return {name: float(value) for name, value in metrics.items() if value}
