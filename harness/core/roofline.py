"""The floor of some work under some ceilings, and what bounds it."""

from dataclasses import dataclass

from harness.core.ceilings import GIGA, TERA, US_PER_S, Ceilings
from harness.core.work import Work

# Compute floor over memory floor. Between the two, neither clearly bounds the task.
MEMORY_BOUND_BELOW = 0.8
COMPUTE_BOUND_ABOVE = 1.2


@dataclass(frozen=True)
class Floor:
    compute_us: float
    memory_us: float
    link_us: float
    given_us: float | None = None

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
    return Floor(
        compute_us=max(matrix_s, vector_s) * US_PER_S,
        memory_us=work.bytes / ceilings.bytes_per_s["read"] * US_PER_S,
        link_us=work.link_bytes / ceilings.link_bytes_per_s * US_PER_S,
        given_us=work.floor_us,
    )


def roofline_metrics(work: Work, floor: Floor, time_us: float | None) -> dict[str, float]:
    """Returns the figures under their logged names. One that does not exist is left out."""
    metrics = {
        "floor_us": floor.us,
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
