"""Why an implementation is as far from the floor as it is, in a sentence or two."""

from harness.core.ceilings import US_PER_S, Ceilings
from harness.core.kernel_names import short_kernel_name
from harness.core.results import Result
from harness.core.roofline import Floor
from harness.core.verdict import FAR_BELOW_FLOOR, LAUNCH_US, is_serial
from harness.core.work import Work

_NEAR_FLOOR = 1.25
# A cause is named only if it accounts for this share of the time.
_NOTABLE = 0.1


def moved_bytes(result: Result, work: Work) -> int | None:
    """Returns the bytes that an implementation moved.

    It returns None where much of that went unseen, as a kernel outside torch's operators does.
    """
    moved = result.outcomes[0].moved_bytes
    return moved if result.time_us and moved and moved >= 0.9 * work.bytes else None


def why(
    result: Result, work: Work, floor: Floor, ceilings: Ceilings, is_floor_sure: bool = True
) -> str | None:
    if not (time_us := result.time_us) or floor.bound not in ("memory", "compute", "balanced"):
        return None
    if time_us < FAR_BELOW_FLOOR * floor.us:
        return f"It takes {time_us / floor.us:.2g} of the floor's time. Check the task's work."
    if is_serial(work, floor):
        return f"It is a chain of {work.serial_products:,} products, each waiting for the last."
    if floor.us < LAUNCH_US and time_us < 10 * LAUNCH_US:
        return f"Launch-bound: the floor is {floor.us:.2g} µs, and a launch costs 5 to 10."
    peak = "memory bandwidth" if floor.memory_us >= floor.compute_us else "compute peak"
    reached = f"{100 * floor.us / time_us:.0f}% of the {peak}"
    if time_us < floor.us:
        return "It is under the floor: L2 helped, or the work is overstated."
    if time_us < _NEAR_FLOOR * floor.us:
        left = "which leaves little" if is_floor_sure else "but on work that need not all be done"
        return f"It reaches {reached}, {left}."

    launches = round(sum(kernel.launches for kernel in result.kernels))
    causes: list[tuple[float, str]] = []
    moved = moved_bytes(result, work)
    if moved and work.bytes and launches != 1:
        extra_us = (moved - work.bytes) / ceilings.bytes_per_s["read"] * US_PER_S
        saving_us = min(extra_us, time_us - floor.us)
        said = f"{f'{launches} kernels' if launches else 'Its steps'} move "
        said += f"{moved / work.bytes:.1f} times the bytes that the task needs; "
        said += f"fusing them could save {_us(saving_us)}."
        causes.append((saving_us, said))
    if gap_us := result.gap_us:
        causes.append((gap_us, f"The GPU waits for {_us(gap_us)} between its {launches} kernels."))
    causes = sorted((each for each in causes if each[0] >= _NOTABLE * time_us), reverse=True)
    if sum(us for us, _ in causes) < (time_us - floor.us) / 2:
        causes.insert(0, (0, _slow_kernel(result, launches, reached)))
    return " ".join(said for _, said in causes[:2])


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
