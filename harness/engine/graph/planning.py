"""The least work that a reference needs, and the plans that are worth timing."""

from dataclasses import dataclass

from harness.core.work import Work
from harness.engine.graph.counting import Count, count_version
from harness.engine.graph.obstacles import contained
from harness.engine.graph.plans import Effort, plan_for
from harness.engine.graph.plans.model import BY_FLOPS, BY_TIME, floor_parts_us
from harness.engine.graph.versions import Version

# A floor is clearly lower at the first share of another. One that is bound by memory on the nominal
# card may not be on others, so the second share of the compute floor will do too.
_LOWER_FLOOR, _LOWER_COMPUTE = 0.8, 0.5
_MOST_EFFORT = 12_000  # about two seconds


@dataclass(frozen=True)
class Plans:
    fastest: Version | None = None  # by modelled time
    least: Version | None = None  # whose floor is clearly lower than the reference's, and lowest
    count: Count | None = None  # of that one
    is_too_large: bool = False  # to be searched whole


def plans_of(written: Version, count: Count, in_fp32: bool = False) -> Plans:
    """Plans for time and then, if compute still bounds the floor, for the fewest FLOPs."""
    fastest = least = None
    effort = Effort(_MOST_EFFORT)
    with contained(written.faults, "planning"):
        version = fastest = plan_for(written, BY_TIME, effort, in_fp32)
        if version and is_lower((own := count_version(version)).work, count.work):
            least, count = version, own
        compute_us, memory_us = floor_parts_us(count.work)
        if compute_us > _LOWER_COMPUTE * memory_us:
            version = plan_for(least or written, BY_FLOPS, effort, in_fp32)
            if version and is_lower((own := count_version(version)).work, count.work):
                least, count = version, own
    return Plans(fastest, least, count if least else None, effort.is_spent)


def is_lower(work: Work, other: Work) -> bool:
    """Returns whether the floor of some work is clearly lower than another's, and never higher."""
    (compute_us, memory_us), theirs = floor_parts_us(work), floor_parts_us(other)
    is_clear = max(compute_us, memory_us) < _LOWER_FLOOR * max(theirs) or (
        compute_us < _LOWER_COMPUTE * theirs[0] and work.flops < _LOWER_COMPUTE * other.flops
    )
    return is_clear and compute_us <= max(theirs) and work.bytes <= other.bytes
