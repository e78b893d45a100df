"""Finds what holds an implementation back, with the evidence and what a cure could gain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from harness.core.ceilings import US_PER_S, Ceilings
from harness.core.figures import prefixed
from harness.core.kernel_names import short_kernel_name
from harness.core.kernels import Counters, Resources
from harness.core.results import Result
from harness.core.roofline import NEAR, Floor
from harness.core.work import Work

# A cause is named only if it accounts for this share of the time, and for this long.
NOTABLE, _LEAST_US = 0.1, 1.0
_WARP = 32
# Warps on an SM. Tensor cores work on while their warps wait, so they need fewer.
_FEW_WARPS, _FEW_FOR_PRODUCTS, _ENOUGH_WARPS = 8, 4, 32
# A sine's slow path has a small stack, which is hardly ever used.
_HARMLESS_STACK_BYTES = 64
_BUSY_PCT = 60
_TENSOR_PRECISIONS = {"fp16", "bf16", "fp8", "int8", "tf32"}
_TENSOR_CORE_GAIN = 7  # over the CUDA cores, at the least


@dataclass(frozen=True)
class Limit:
    name: str
    gain_us: float  # if nothing else held it back
    evidence: str
    cure: str  # the subject of "could save"


def limits_of(
    result: Result, work: Work, floor: Floor, ceilings: Ceilings, processors: int
) -> list[Limit]:
    """Returns the limits, the largest first. A healthy implementation has none."""
    if not (time_us := result.time_us) or time_us < NEAR * floor.reachable_us:
        return []
    rules = _Rules(result, work, floor, ceilings, processors)
    by_name: dict[str, list[Limit]] = {}
    for limit in rules.every():
        by_name.setdefault(limit.name, []).append(limit)
    summed = [_together(each) for each in by_name.values()]
    least_us, left_us = max(_LEAST_US, NOTABLE * time_us), time_us - floor.reachable_us
    ranked = sorted(summed, key=lambda each: -each.gain_us)
    capped = [Limit(e.name, min(e.gain_us, left_us), e.evidence, e.cure) for e in ranked]
    return [each for each in capped if each.gain_us >= least_us]


def moved_bytes(result: Result, work: Work) -> int | None:
    """Returns the bytes that an implementation's operators moved.

    It returns None where much of that went unseen, as a kernel outside torch's operators does.
    """
    moved = result.outcomes[0].moved_bytes
    return moved if result.time_us and moved and moved >= 0.9 * work.bytes else None


def _together(limits: list[Limit]) -> Limit:
    """Adds up one limit over several kernels, and keeps the evidence of the worst."""
    worst = max(limits, key=lambda each: each.gain_us)
    return Limit(worst.name, sum(each.gain_us for each in limits), worst.evidence, worst.cure)


class _Rules:
    def __init__(
        self, result: Result, work: Work, floor: Floor, ceilings: Ceilings, processors: int
    ) -> None:
        self._result, self._work, self._floor, self._processors = result, work, floor, processors
        self._busy_us = result.busy_us or result.time_us or 0
        self._us_per_byte = US_PER_S / ceilings.bytes_per_s["read"]

    def every(self) -> Iterator[Limit]:
        resources, counters = self._result.resources, self._result.counters
        whole_us = sum(each.time_us for each in resources)
        for kernel in resources if whole_us else ():
            time_us = self._busy_us * kernel.time_us / whole_us
            yield from self._of_its_launch(kernel, time_us)
            if not counters:
                yield from self._of_its_stack(kernel, time_us)
        whole_us = sum(each.time_us for each in counters)
        for launch in counters if whole_us else ():
            yield from self._of_its_counters(launch, self._busy_us * launch.time_us / whole_us)
        yield from self._measured_rereads() if counters else self._counted_rereads()
        yield from self._no_tensor_cores()

    def _of_its_launch(self, kernel: Resources, time_us: float) -> Iterator[Limit]:
        name, sms = short_kernel_name(kernel.name), self._processors
        # No grid shortens a launch's first microsecond.
        time_us = max(0.0, time_us - kernel.launches * _LEAST_US)
        warps = math.ceil(kernel.threads / _WARP)
        may_multiply = self._work.matrix_flops and kernel.tensor_cores is not False
        few = _FEW_FOR_PRODUCTS if may_multiply else _FEW_WARPS
        room, given = kernel.resident_blocks * warps, math.ceil(kernel.blocks / sms) * warps
        if 2 * kernel.blocks <= sms or given < few <= room:
            used = min(1, kernel.blocks / sms) * (given / _ENOUGH_WARPS if given < few else 1)
            said = f"{name} has {kernel.blocks:,} blocks of {kernel.threads} threads for {sms} SMs."
            yield Limit("small_grid", time_us * (1 - used), said, "Splitting the work further")
        if room < few and not self._has_a_busy_unit(name):
            held = f"{kernel.shared_bytes / 1e3:.0f} kB of shared memory"
            held += f" and {kernel.registers} registers a thread"
            said = f"An SM holds only {room} of {name}'s warps, with {held}."
            gain_us = time_us * min(1, kernel.blocks / sms) * (1 - room / _ENOUGH_WARPS)
            yield Limit("low_occupancy", gain_us, said, "Smaller tiles, fewer stages or more warps")

    def _has_a_busy_unit(self, name: str) -> bool:
        own = (each for each in self._result.counters if short_kernel_name(each.name) == name)
        return any(max(each.busy_pct.values()) >= _BUSY_PCT for each in own)

    def _of_its_stack(self, kernel: Resources, time_us: float) -> Iterator[Limit]:
        if (spilled := kernel.spill_bytes or 0) > _HARMLESS_STACK_BYTES:
            threads = kernel.launches * kernel.blocks * kernel.threads
            said = f"{short_kernel_name(kernel.name)} spills {spilled:,} bytes a thread."
            # Each spilled value is written and read, at least once.
            yield _spills(min(time_us, 2 * spilled * threads * self._us_per_byte), said)

    def _of_its_counters(self, launch: Counters, time_us: float) -> Iterator[Limit]:
        name = short_kernel_name(launch.name)
        if launch.local_bytes:
            said = f"{name} moves {prefixed(launch.local_bytes, 'B')} of spilled registers."
            yield _spills(min(time_us, launch.local_bytes * self._us_per_byte), said)
        if 2 * launch.unused_bytes >= launch.sector_bytes > 0:
            unused = launch.unused_bytes / launch.sector_bytes
            gain_us = min(time_us * unused, launch.unused_bytes * self._us_per_byte)
            said = f"{name} uses {1 - unused:.0%} of each sector that it loads or stores."
            yield Limit(
                "uncoalesced", gain_us, said, "Neighbouring threads on neighbouring addresses"
            )
        if 2 * launch.bank_conflicts >= launch.shared_accesses > 0:
            share = launch.bank_conflicts / launch.shared_accesses
            said = f"{share:.0%} of {name}'s accesses to shared memory are bank conflicts."
            gain_us = time_us * min(1, launch.bank_conflicts / launch.cycles)
            yield Limit("bank_conflicts", gain_us, said, "Padding or swizzling the tile")
        if (busy := launch.busy_pct.get("special functions", 0)) >= _BUSY_PCT:
            said = f"{name} keeps the unit for exponentials, logarithms and roots {busy:.0f}% busy."
            gain_us = time_us * busy / 100 - self._floor.special_us
            yield Limit("special_functions", gain_us, said, "Fewer of them, or polynomials,")

    def _measured_rereads(self) -> Iterator[Limit]:
        counters, needed = self._result.counters, self._work.bytes
        moved = sum(each.dram_bytes for each in counters)
        extra = moved - needed - sum(each.local_bytes for each in counters)
        # A product reads its operands several times, at no cost while it computes.
        if needed and extra >= NOTABLE * needed and 2 * moved * self._us_per_byte >= self._busy_us:
            read = prefixed(sum(each.read_bytes for each in counters), "B")
            said = f"It moves {moved / needed:.1f} times the bytes that the task needs: "
            said += f"{prefixed(moved, 'B')} for {prefixed(needed, 'B')}, of which it reads {read}."
            cure = "One pass" if len(counters) == 1 else f"Fusing its {len(counters)} kernels"
            yield Limit("rereads", extra * self._us_per_byte, said, cure)

    def _counted_rereads(self) -> Iterator[Limit]:
        launches = round(sum(kernel.launches for kernel in self._result.kernels))
        moved, needed = moved_bytes(self._result, self._work), self._work.bytes
        if moved and needed and launches != 1:
            said = f"{f'{launches} kernels' if launches else 'Its steps'} move "
            said += f"{moved / needed:.1f} times the bytes that the task needs."
            yield Limit("rereads", (moved - needed) * self._us_per_byte, said, "Fusing them")

    def _no_tensor_cores(self) -> Iterator[Limit]:
        precisions = sorted(_TENSOR_PRECISIONS & set(self._work.matrix_flops))
        flops = sum(self._work.matrix_flops[each] for each in precisions)
        matters = _TENSOR_CORE_GAIN * self._floor.compute_us > NEAR * self._floor.reachable_us
        if 2 * flops > self._work.flops and matters and self._result.tensor_cores is False:
            said = f"Its {' and '.join(precisions)} products run without the tensor cores."
            gain_us = self._busy_us - self._floor.reachable_us
            yield Limit("no_tensor_cores", gain_us, said, "Using them, as tl.dot does,")


def _spills(gain_us: float, evidence: str) -> Limit:
    return Limit("spills", gain_us, evidence, "A smaller tile for each thread")
