"""What a worker can be asked to do. It answers with the records in `events`."""

from dataclasses import dataclass, field

from harness.core.ceilings import Ceilings
from harness.core.request import Request, TaskRequest
from harness.core.spec import Sources, Spec


@dataclass(frozen=True)
class Surroundings:
    """What a worker is sent ahead of each job."""

    cwd: str
    cache: str
    variables: dict[str, str]
    takes_turns: bool = False  # other workers use the device too


@dataclass(frozen=True, kw_only=True)
class Job:
    # "cuda", "cpu", or "auto" for the better of those present. None: it opens no device.
    device: str | None = None


@dataclass(frozen=True)
class Probe(Job):
    """Report the device, and the versions that this interpreter sees."""


@dataclass(frozen=True)
class Diagnose(Job):
    """Try the parts that a measurement relies on."""


@dataclass(frozen=True)
class ListCatalogue(Job):
    """List the built-in tasks."""


@dataclass(frozen=True)
class FindTasks(Job):
    folder: str


@dataclass(frozen=True)
class ListShapes(Job):
    task: TaskRequest


@dataclass(frozen=True)
class Describe(Job):
    """Load a task and make its Spec. Only work that depends on the data needs a device."""

    request: Request
    # A replayed run's, in place of the files as they are now.
    sources: Sources | None
    candidate: Sources | None
    on_cpu: bool
    has_tf32: bool
    timed: bool
    extra: dict[str, Sources] = field(default_factory=dict)  # stored, like `sources`


@dataclass(frozen=True)
class SizeTasks(Job):
    """Size one task after another. It ends early once a task has left a trace in the process."""

    requests: dict[str, Request]
    ceilings: Ceilings
    quality: bool = False  # also look for flaws


@dataclass(frozen=True)
class Calibrate(Job):
    bandwidth: bool
    precisions: tuple[str, ...]
    limits: bool = False  # the small copies, and the rate of special functions


@dataclass(frozen=True)
class TimeIncumbents(Job):
    spec: Spec
    ceilings: Ceilings
    settled: tuple[str, ...]  # what an earlier worker found bad, or died of
    claims: str | None = None  # the folder through which helpers take compiles off it


@dataclass(frozen=True)
class CompileAhead(Job):
    """Fill the compile caches with the incumbents that no other worker has claimed."""

    spec: Spec
    claims: str


@dataclass(frozen=True)
class TimeExtra(Job):
    """Check and time a kernel library, or one of the user's own incumbents."""

    spec: Spec
    name: str


@dataclass(frozen=True)
class ReadTrace(Job):
    """Read a profiler's trace, and write its regions."""

    path: str


@dataclass(frozen=True)
class CutModel(Job):
    """Record a model and write its regions.

    With a device, also time it, and each region briefly.
    """

    request: Request
    has_tf32: bool


@dataclass(frozen=True)
class WriteOperators(Job):
    """Record a task's forward pass on real inputs, and write it as a task file."""

    spec: Spec


@dataclass(frozen=True)
class TimeModel(Job):
    """Time a model with the kernels of a package that `apply` wrote."""

    spec: Spec
    package: Sources
    kernels: dict[str, str]  # by region


@dataclass(frozen=True)
class JudgeCandidate(Job):
    spec: Spec
    flaws: dict[str, str] | None = None  # of the task, if an earlier trial has looked for them


@dataclass(frozen=True)
class AwaitCandidate(Job):
    """Get ready to judge a task like this one, and wait for a JudgeCandidate."""

    spec: Spec


@dataclass(frozen=True)
class ReadKernel(Job):
    """Read a candidate's files, and run none of them."""

    request: Request


@dataclass(frozen=True)
class ShowTask(Job):
    spec: Spec


@dataclass(frozen=True)
class CountCall:
    """Call one implementation, in a process that Nsight Compute has started."""

    spec: Spec
    name: str
