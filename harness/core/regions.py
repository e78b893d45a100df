"""A model's regions, and the times of the model as a whole."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Region:
    name: str
    calls: int
    modules: str
    # It cannot change the ranking, so only eager is timed.
    is_minor: bool = False
    is_random: bool = False
    # Where a pattern can be a region or an epilogue, both cuts are measured. This names the
    # pattern's region, and says whether this one is of the cut that splits the pattern up.
    contest: str = ""
    is_split: bool = False
    cut_regions: int = 0  # how many regions its own cut has in the place of the other's


@dataclass(frozen=True)
class RegionFile:
    region: Region
    text: str  # a task file
    obstacle: str = ""  # why there is none


@dataclass(frozen=True)
class ModelTime:
    """The time of one form of a model: eager, compiled, applied, or `graphed` after that."""

    name: str
    time_us: float | None = None  # of a call in a loop, with the host's share
    busy_us: float | None = None  # during which any kernel ran. None on a CPU
    error: float | None = None  # relative L2, against eager
    reason: str = ""  # why it has no time
    is_shared: bool = False  # another program was using the GPU
