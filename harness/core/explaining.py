"""Why an implementation is as far from the floor as it is, in a sentence or two."""

from harness.core.figures import percent
from harness.core.kernel_names import short_kernel_name
from harness.core.kernels import busiest_unit
from harness.core.limits import NOTABLE, Limit
from harness.core.results import Result
from harness.core.roofline import NEAR, Floor
from harness.core.verdict import FAR_BELOW_FLOOR, LAUNCH_US, is_serial
from harness.core.work import Work


def why(
    result: Result, work: Work, floor: Floor, limits: list[Limit], is_floor_sure: bool = True
) -> str | None:
    if not (time_us := result.time_us) or floor.bound not in ("memory", "compute", "balanced"):
        return None
    if time_us < FAR_BELOW_FLOOR * floor.us:
        return f"It takes {time_us / floor.us:.2g} of the floor's time. Check the task's work."
    left = "which leaves little" if is_floor_sure else "but on work that need not all be done"
    if floor.why_unreachable and floor.us <= time_us < NEAR * floor.reachable_us:
        return f"It is close to the {_us(floor.reachable_us)} that can be reached, {left}."
    if is_serial(work, floor):
        return f"It is a chain of {work.serial_products:,} products, each waiting for the last."
    if floor.us < LAUNCH_US and time_us < 10 * LAUNCH_US and not floor.copy_us:
        return f"Launch-bound: the floor is {floor.us:.2g} µs, and a launch costs 5 to 10."
    peak = "memory bandwidth" if floor.memory_us >= floor.compute_us else "compute peak"
    reached = f"{percent(100 * floor.us / time_us)} of the {peak}"
    if time_us < floor.us:
        return "It is under the floor: L2 helped, or the work is overstated."
    if time_us < NEAR * floor.reachable_us:
        return f"It reaches {reached}, {left}."
    if floor.why_unreachable:
        share = percent(100 * floor.reachable_us / time_us)
        reached = f"{share} of the speed that a kernel can have"

    launches = round(sum(kernel.launches for kernel in result.kernels))
    causes = [
        (e.gain_us, f"{e.evidence} {e.cure} could save up to {_us(e.gain_us)}.") for e in limits
    ]
    if (gap_us := result.gap_us) and gap_us >= NOTABLE * time_us:
        causes.append((gap_us, f"The GPU waits for {_us(gap_us)} between its {launches} kernels."))
    causes.sort(key=lambda each: -each[0])
    said = [text for _, text in causes[:2]]
    if sum(us for us, _ in causes) < (time_us - floor.reachable_us) / 2:
        said = [_slow_kernel(result, launches, reached), *said[:1], *_busiest(result)]
    return " ".join(said)


def _busiest(result: Result) -> list[str]:
    if not result.counters:
        return []
    unit, pct = busiest_unit(result.counters)
    return [f"Its busiest unit is {unit}, at {pct:.0f}%."]


def _slow_kernel(result: Result, launches: int, reached: str) -> str:
    if not result.kernels:
        return f"It reaches only {reached}."
    longest = max(result.kernels, key=lambda kernel: kernel.time_us)
    share = 100 * longest.time_us / sum(kernel.time_us for kernel in result.kernels)
    name = short_kernel_name(longest.name)
    if share >= 95 and longest.launches == 1:
        return f"One kernel ({name}) takes the time, and reaches only {reached}."
    return f"It reaches only {reached}. Of {launches} kernels, {name} takes {share:.0f}%."


def _us(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g} µs" if value < 1e6 else f"{value / 1e6:.1f} s"
