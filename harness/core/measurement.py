"""The raw facts of a run. Nothing here is a conclusion."""

import statistics
from dataclasses import dataclass, field

from harness.core.ceilings import Ceilings
from harness.core.device import Platform
from harness.core.kernels import Counters, Resources
from harness.core.spec import FORMAT_VERSION
from harness.core.work import Waste


@dataclass(frozen=True)
class Kernel:
    """The launches of one name within a call."""

    name: str
    launches: float
    time_us: float


@dataclass(frozen=True)
class Launch:
    """One kernel's run within a typical call."""

    kernel: int  # its index among the Timing's
    stream: int
    start_us: float
    time_us: float


@dataclass(frozen=True)
class DeviceState:
    """The device just after a reading."""

    sm_mhz: int | None = None
    memory_mhz: int | None = None
    throttling: tuple[str, ...] = ()
    shared: bool = False


@dataclass(frozen=True)
class Timing:
    samples_us: tuple[float, ...]
    busy_us: tuple[float, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    states: tuple[DeviceState, ...] = ()
    best_of: bool = False
    launches: tuple[Launch, ...] = ()
    is_queued: bool = False  # each call was all launched before it began, so the host had no part

    @property
    def time_us(self) -> float:
        return min(self.samples_us) if self.best_of else statistics.median(self.samples_us)


@dataclass(frozen=True)
class Fault:
    """What is wrong with the first wrong output of an answer."""

    wrong_pct: float | None  # of its elements
    where: str


@dataclass(frozen=True)
class Outcome:
    """What became of one implementation in one process."""

    name: str  # "eager", or with a backend "library.cudnn"
    status: str  # ok, wrong, unchecked, failed, timeout, skipped
    reason: str | None = None
    error: float | None = None  # relative L2, against the reference
    compile_s: float | None = None
    graph_breaks: tuple[str, ...] = ()
    timing: Timing | None = None
    call: str | None = None  # the library call that was found for a task without one
    caveats: tuple[str, ...] = ()
    moved_bytes: int | None = None  # by its operators, or by the kernels that they were fused into
    version: str | None = None  # of the installed package that it comes from
    flaws: tuple[str, ...] = ()  # of the task, which a candidate's judge looks for
    is_library: bool = False  # it is a kernel library's, and so not torch's
    untimed: str | None = None  # the set-up that a server would do once
    is_guess: bool = False  # it was matched by its answer alone, and so serves only for timing
    fault: Fault | None = None
    fragile: tuple[str, ...] = ()  # a sentence for each hard input that a candidate fails on
    resources: tuple[Resources, ...] = ()  # of its kernels, the longest first


@dataclass(frozen=True)
class Patterns:
    found: tuple[str, ...] = ()  # the kinds that torch has a call for
    untried: tuple[str, ...] = ()  # those for which no right incumbent had the best call
    likely_us: float | None = None  # of plain calls of the same sizes, where some are untried


@dataclass(frozen=True)
class Libraries:
    """Those that have a kernel for the task on this device."""

    installed: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    outcomes: tuple[Outcome, ...]
    timer: str | None = None  # the one that ran, which may be a fallback
    warnings: tuple[str, ...] = ()
    patterns: Patterns = Patterns()
    libraries: Libraries = Libraries()
    every_pattern: tuple[str, ...] = ()  # the reference's kinds, if its Spec does not have them
    waste: tuple[Waste, ...] | None = None  # None if it was not looked for
    flaws: dict[str, str] | None = None  # what shows each of the task's, if they were looked for


@dataclass(frozen=True)
class Measurement:
    platform: Platform
    ceilings: Ceilings
    trials: tuple[Trial, ...] = field(default=())  # none in a projected run
    variables: dict[str, str] = field(default_factory=dict)  # those that compilers read
    format_version: int = FORMAT_VERSION
    counters: dict[str, tuple[Counters, ...]] = field(default_factory=dict)  # by implementation
    warnings: tuple[str, ...] = ()  # beside those of its trials
    incumbent_age_s: float | None = None  # if their trials are those of an earlier run

    @property
    def timer(self) -> str | None:
        return next((trial.timer for trial in self.trials if trial.timer), None)

    @property
    def flaws(self) -> tuple[str, ...]:
        outcomes = (each for trial in self.trials for each in trial.outcomes)
        return tuple(dict.fromkeys(flaw for each in outcomes for flaw in each.flaws))

    @property
    def missing_libraries(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for each in self.trials for name in each.libraries.missing))

    @property
    def patterns(self) -> Patterns:
        """Those of the trial that is most in doubt."""
        every = (trial.patterns for trial in self.trials)
        return max(every, key=lambda each: len(each.untried), default=Patterns())
