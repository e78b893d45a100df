"""What is known of a kernel beside its time: the resources that it takes, and its counters."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """Describes the launches of one kernel with one grid, within a call. None is not known."""

    name: str
    time_us: float  # of all those launches, in a call of its own
    launches: int
    blocks: int
    threads: int  # in a block
    registers: int  # of a thread
    shared_bytes: int  # of a block
    resident_blocks: int  # that an SM has room for
    occupancy_pct: float  # their threads, over the most that an SM can hold
    waves: float
    is_own: bool  # or else torch launched it
    spill_bytes: int | None = None  # a thread's local memory
    tensor_cores: bool | None = None


@dataclass(frozen=True)
class Counters:
    """Nsight Compute's figures for one launch."""

    name: str
    time_us: float
    read_bytes: float  # from the device's memory
    written_bytes: float
    local_bytes: float  # loads and stores of spilled values
    sector_bytes: float  # of the 32-byte sectors that loads and stores asked for
    unused_bytes: float  # of those
    shared_accesses: float
    bank_conflicts: float  # of those
    cycles: float  # over all SMs
    busy_pct: dict[str, float]  # by unit

    @property
    def dram_bytes(self) -> float:
        return self.read_bytes + self.written_bytes


def counter_metrics(launches: tuple[Counters, ...]) -> dict[str, float]:
    """Returns a call's counters under their logged names."""
    if not launches:
        return {}
    metrics = {
        "dram_bytes": sum(each.dram_bytes for each in launches),
        "dram_read_bytes": sum(each.read_bytes for each in launches),
        "bank_conflicts": sum(each.bank_conflicts for each in launches),
        "busiest_pct": busiest_unit(launches)[1],
    }
    if sectors := sum(each.sector_bytes for each in launches):
        metrics["sector_pct"] = 100 * (1 - sum(each.unused_bytes for each in launches) / sectors)
    return metrics


def busiest_unit(launches: tuple[Counters, ...]) -> tuple[str, float]:
    """Returns the unit that was busy for the largest share of a call, and that share."""
    whole_us = sum(each.time_us for each in launches)
    shares = {
        unit: sum(each.busy_pct.get(unit, 0) * each.time_us for each in launches) / whole_us
        for unit in launches[0].busy_pct
    }
    return max(shares.items(), key=lambda item: item[1])
