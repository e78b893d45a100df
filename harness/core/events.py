"""What a job or a trial tells whoever started it. Each is sent at once, so a crash loses none."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.core.device import Platform
from harness.core.measurement import Libraries, Outcome, Patterns
from harness.core.regions import ModelTime, RegionFile
from harness.core.sizing import Sizing
from harness.core.spec import Sources, Spec
from harness.core.work import Waste


@dataclass(frozen=True)
class Event:
    pass


Sink = Callable[[Event], None]


@dataclass(frozen=True)
class Activity(Event):
    """From here on, time and any crash are charged to the implementation `name`."""

    doing: str
    name: str = ""


class Need(enum.Enum):
    """What a worker needs of a device that other workers use too."""

    NOTHING = "nothing"  # it is compiling
    SHARED = "shared"
    QUIET = "quiet"  # it is timing or tuning
    ALONE = "alone"  # it has nothing more to compile, so its helpers are to end


@dataclass(frozen=True)
class TurnWanted(Event):
    """The worker waits for one line in reply: the number of other workers on its device."""

    need: str  # the value of a Need


@dataclass(frozen=True)
class RanOutOfMemory(Event):
    pass


@dataclass(frozen=True)
class Done(Event):
    pass


@dataclass(frozen=True)
class Refused(Event):
    """The job was bad input."""

    message: str


@dataclass(frozen=True)
class Crashed(Event):
    reason: str
    traceback: str


@dataclass(frozen=True)
class Warned(Event):
    text: str


@dataclass(frozen=True)
class TimerChosen(Event):
    name: str


@dataclass(frozen=True)
class OutcomeChanged(Event):
    outcome: Outcome


@dataclass(frozen=True)
class PatternsFound(Event):
    patterns: Patterns


@dataclass(frozen=True)
class GraphListed(Event):
    text: str  # the reference's operators, for people to read
    patterns: tuple[str, ...]


@dataclass(frozen=True)
class WasteFound(Event):
    waste: tuple[Waste, ...]


@dataclass(frozen=True)
class LibrariesFound(Event):
    libraries: Libraries


@dataclass(frozen=True)
class CodeGenerated(Event):
    name: str  # of the implementation
    code: str


@dataclass(frozen=True)
class AssemblyFound(Event):
    files: dict[str, str]  # a candidate's PTX and SASS


@dataclass(frozen=True)
class CandidateFailed(Event):
    traceback: str


@dataclass(frozen=True)
class Probed(Event):
    platform: Platform
    gpus: int
    requires: dict[str, tuple[str, ...]]  # what each of the platform's packages asks for


@dataclass(frozen=True)
class Diagnosed(Event):
    gpu_build: bool
    timer: str
    reads_clocks: bool


@dataclass(frozen=True)
class ListedTask:
    name: str
    summary: str
    shape: dict[str, Any]
    dtype: str
    has_library: bool


@dataclass(frozen=True)
class CatalogueListed(Event):
    tasks: tuple[ListedTask, ...]


@dataclass(frozen=True)
class TasksFound(Event):
    paths: tuple[str, ...]


@dataclass(frozen=True)
class ShapesListed(Event):
    dimensions: tuple[tuple[str, ...], ...]  # of each shape that the file lists
    ranking_by: str | None = None  # how their times count, in a contest's problem


@dataclass(frozen=True)
class KernelRead(Event):
    sources: Sources


@dataclass(frozen=True)
class TaskShown(Event):
    signature: str
    reference: str


@dataclass(frozen=True)
class FlawsFound(Event):
    flaws: dict[str, str]


@dataclass(frozen=True)
class Described(Event):
    spec: Spec
    timer: str  # the one asked for, or what stands in for it on a CPU
    listing: str  # of the reference's graph, or why there is none yet


@dataclass(frozen=True)
class DeviceNeeded(Event):
    """The work depends on the data, and the job named no device to count it on."""


@dataclass(frozen=True)
class TaskSized(Event):
    key: str
    sizing: Sizing


@dataclass(frozen=True)
class ModelCut(Event):
    spec: Spec
    regions: tuple[RegionFile, ...]
    allow_tf32: bool | None  # as the model ran
    is_whole: bool = True  # or else it is too large, and its layers shared their weights


@dataclass(frozen=True)
class TraceRead(Event):
    regions: tuple[RegionFile, ...]
    card: str | None  # as its driver names it. None in a trace without a GPU
    busy_us: float
    span_us: float
    steps: int
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class ModelTimed(Event):
    time: ModelTime


@dataclass(frozen=True)
class RegionTimed(Event):
    name: str
    eager_us: float


@dataclass(frozen=True)
class Calibrated(Event):
    bytes_per_s: dict[str, float]
    flops_per_s: dict[str, float]
    unmeasured: dict[str, str]  # why, by precision
    shared: bool  # another program was using the GPU
    copy_us: dict[str, float] = field(default_factory=dict)  # by the bytes moved
    special_per_s: dict[str, float] = field(default_factory=dict)  # by function
