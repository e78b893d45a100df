"""What the user asked for. Each field is a config key, and the config's schema is made from it."""

import re
from dataclasses import dataclass, field
from typing import Any

from harness.core.dtypes import PRECISIONS
from harness.core.numbers import require_not_negative, require_positive
from harness.system.errors import BadInput, unknown
from harness.system.secrets import holds_secret


@dataclass(frozen=True)
class TaskRequest:
    name: str = ""
    path: str | None = None
    dtype: str | None = None  # None: the task's own
    shape: dict[str, Any] = field(default_factory=dict)
    allow_tf32: bool | None = None  # None: as torch and the task leave it
    backward: bool = False  # measure the gradient
    shapes: str = "largest"  # of those that the file lists: or "all", or one by its index
    library: str | None = None  # a function's name, or a lambda
    floor_us: float | None = None  # for a task whose floor comes from a model of its own
    # For graders.
    reference: str | None = None
    args: tuple[str, ...] = ()  # the reference's extra arguments, as Python
    unit: str | None = None
    # For definitions.
    workloads: str | None = None
    # For task=expr.
    expr: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive("task.floor_us", self.floor_us)
        if not re.fullmatch("largest|all|[0-9]+", self.shapes):
            raise BadInput(f"task.shapes is largest, all or an index, not {self.shapes!r}.")
        if self.unit not in (None, "flops", "bytes"):
            raise BadInput(f"task.unit is flops or bytes, not {self.unit!r}.")

    @property
    def title(self) -> str:
        return self.name + " backward" * self.backward


@dataclass(frozen=True)
class Hardware:
    """A datasheet or, without `memory_gbps`, the device present with measured ceilings."""

    name: str = ""
    device_names: tuple[str, ...] = ()
    memory_gbps: float | None = None
    tflops: dict[str, float] = field(default_factory=dict)
    cache_mb: float | None = None
    shared_kb: float | None = None
    # A link belongs to the host, not to the card. This is a cautious figure for PCIe.
    link_gbps: float = 50.0
    any_device: bool = False  # time on whatever is present, and never project

    def __post_init__(self) -> None:
        for key in ("memory_gbps", "cache_mb", "shared_kb", "link_gbps"):
            require_positive(f"hardware.{key}", getattr(self, key))
        for precision, tflops in self.tflops.items():
            if precision not in (*PRECISIONS, "fp64_vector"):
                raise unknown("precision in hardware.tflops:", precision, PRECISIONS)
            require_positive(f"hardware.tflops.{precision}", tflops)
        if (self.memory_gbps is None) != (not self.tflops):
            raise BadInput(
                "a datasheet needs both hardware.memory_gbps and hardware.tflops. "
                "Give both, or start from a named card."
            )

    @property
    def is_classic(self) -> bool:
        """The classic recipe gives a grader only the roof of the unit that it declares."""
        return self.name == "h200_classic"

    @property
    def is_datasheet(self) -> bool:
        return self.memory_gbps is not None


@dataclass(frozen=True)
class Incumbents:
    name: str = ""
    names: tuple[str, ...] = ()
    until_t4: bool = False  # stop once the tier is T4, which no other incumbent can change


@dataclass(frozen=True)
class Candidate:
    """A kernel to be judged. Without a name there is none."""

    name: str = ""
    path: str | None = None  # FILE or FILE:NAME. None: the harness's own challenger
    factory: bool = False  # NAME takes the shape, and returns the kernel
    out_param: bool = False  # it writes into trailing arguments
    zeroed: bool = False  # and those start as zeros
    args: dict[str, Any] = field(default_factory=dict)
    seeds: int = 3  # checked before it is timed

    def __post_init__(self) -> None:
        require_positive("candidate.seeds", self.seeds)
        for name in self.args:
            if not name.isidentifier():
                raise BadInput(f"{name!r} in candidate.args is not the name of an argument.")

    @property
    def function(self) -> str | None:
        return split_function(self.path or "")[1]


def split_function(path: str) -> tuple[str, str | None]:
    """The two parts of FILE:NAME. A colon elsewhere in a path is part of it."""
    found = re.fullmatch(r"(.*\.\w+):([\w${}.]+)", path, re.DOTALL)
    return (found[1], found[2]) if found and not found[2].endswith(".py") else (path, None)


@dataclass(frozen=True)
class Gate:
    """The time that a candidate must keep up with."""

    name: str = ""
    reference_us: float | None = None
    run: str | None = None
    incumbent: bool = False
    table: str | None = None
    step: str | None = None
    tolerance: float = 1.3

    def __post_init__(self) -> None:
        require_positive("gate.reference_us", self.reference_us)
        require_positive("gate.tolerance", self.tolerance)
        if len(self.kinds) > 1:
            raise BadInput(f"a gate has one reference time. Choose {' or '.join(self.kinds)}.")

    @property
    def kinds(self) -> list[str]:
        given = [key for key in ("reference_us", "run", "table") if getattr(self, key) is not None]
        return [f"gate.{key}" for key in (*given, *["incumbent"] * self.incumbent)]


@dataclass(frozen=True)
class TimerSettings:
    name: str = "trace"
    # The bare timers, best_of and loop. None: the recipe's own count.
    warmup: int | None = None
    calls: int | None = None
    # The other timers sample until every median is known to `stable_pct`, or `max_s` is spent.
    min_samples: int = 10
    stable_pct: float = 0.3
    max_s: float = 2.0

    def __post_init__(self) -> None:
        require_not_negative("timer.warmup", self.warmup)
        for key in ("calls", "min_samples", "stable_pct", "max_s"):
            require_positive(f"timer.{key}", getattr(self, key))


@dataclass(frozen=True)
class Tolerance:
    """Replaces the default bound on an answer's error, if either part is given."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        require_not_negative("check.rtol", self.rtol)
        require_not_negative("check.atol", self.atol)


@dataclass(frozen=True)
class Env:
    """The interpreter that measures, and its compiler's settings."""

    name: str = "default"
    python: str | None = None  # None: the one that runs the harness
    torch: str | None = None
    triton: str | None = None
    packages: tuple[str, ...] = ()
    index_url: str | None = None
    vars: dict[str, str] = field(default_factory=dict)
    inductor: dict[str, Any] = field(default_factory=dict)  # torch._inductor.config, dotted

    def __post_init__(self) -> None:
        for key, version in self.pins.items():
            if not re.fullmatch(r"\d+(\.\d+)+[\w.]*(\+[\w.]+)?", version):
                raise BadInput(f"env.{key} must be a version such as 2.13.0, not {version!r}.")
        for package in self.packages:
            if not package.strip() or package.lstrip().startswith("-"):
                raise BadInput(f"env.packages holds {package!r}, which is not a requirement.")
        for address in (self.index_url or "", *self.packages):
            if re.search(r"https?://[^/\s]*@", address):
                raise BadInput(
                    "a URL in env holds credentials, and it would be logged. Put them in ~/.netrc."
                )
        for name in self.vars:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise BadInput(f"{name!r} in env.vars is not the name of a variable.")
            if holds_secret(name, self.vars[name]):
                raise BadInput(
                    f"env.vars.{name} looks like a credential, and it would be logged. "
                    "Export it in the shell, from where workers inherit it."
                )

    @property
    def pins(self) -> dict[str, str]:
        """The versions that were asked for."""
        versions = {"torch": self.torch, "triton": self.triton}
        return {name: version for name, version in versions.items() if version is not None}


@dataclass(frozen=True)
class Request:
    task: TaskRequest = field(default_factory=TaskRequest)
    hardware: Hardware = field(default_factory=Hardware)
    incumbent: Incumbents = field(default_factory=Incumbents)
    candidate: Candidate = field(default_factory=Candidate)
    gate: Gate = field(default_factory=Gate)
    timer: TimerSettings = field(default_factory=TimerSettings)
    check: Tolerance = field(default_factory=Tolerance)
    env: Env = field(default_factory=Env)
    preset: str | None = None
    seed: int = 0
    repeats: int = 1  # trials, each in a process of its own
    cache: str = "warm"  # of compiled code. "cold" compiles and tunes afresh
    timeout_s: float = 300.0
    label: str | None = None
    experiment: str = "headroom"

    def __post_init__(self) -> None:
        require_positive("timeout_s", self.timeout_s)
        require_positive("repeats", self.repeats)
        if self.cache not in ("warm", "cold"):
            raise unknown("cache", self.cache, ("warm", "cold"))
        if not 0 <= self.seed < 2**63:
            raise BadInput(f"seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if not self.experiment.strip() or len(self.experiment) > 255:
            raise BadInput("experiment must be a name of 1 to 255 characters.")
        if self.label and len(self.label) > 500:
            raise BadInput("label must be at most 500 characters long.")
        if not self.candidate.name and (self.gate.kinds or self.candidate.args):
            what = "a gate" if self.gate.kinds else "candidate.args"
            raise BadInput(f"{what} needs a candidate. Add candidate.path=FILE.")
        if self.gate.incumbent and not self.incumbent.names:
            raise BadInput("gate=incumbent has no reference time with incumbent=none.")


def default_request() -> Request:
    """What conf/config.yaml composes to, apart from the task, for callers without Hydra."""
    every = Incumbents("all", ("eager", "compile", "max_autotune", "library", "autocast"))
    return Request(hardware=Hardware("auto"), incumbent=every)
