"""What the user asked for. Each field is a config key, and declares its own Meaning."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from harness.core import needs
from harness.core.dtypes import PRECISIONS
from harness.core.meaning import Logged, Role, Syntax, setting
from harness.core.numbers import require_not_negative, require_positive
from harness.core.user_tags import require_user_tags
from harness.system.errors import BadInput, unknown
from harness.system.secrets import holds_secret

_harmless = functools.partial(setting, harmless=True)
_incidental = functools.partial(_harmless, role=Role.INCIDENTAL)
_problem = functools.partial(_harmless, role=Role.PROBLEM, listed=False)
_of_a_kernel = functools.partial(_harmless, needs=needs.CANDIDATE)
_choice = functools.partial(_incidental, logged=Logged.ALWAYS)
_version = functools.partial(_harmless, role=Role.COMPILER, listed=False, syntax=Syntax.WORD)

MODEL_TASKS = ("hf", "timm")
TRACE = "profiler trace"  # the name of task=trace, since `trace` may be that of a task's file
_PHASES = ("prefill", "decode", "train")


@dataclass(frozen=True)
class TaskRequest:
    name: str = _problem("", logged=Logged.ALWAYS, logged_as="task", fixed_in_replay=True)
    path: str | None = setting(None, role=Role.INCIDENTAL, syntax=Syntax.FILE, fixed_in_replay=True)
    dtype: str | None = _problem(
        None, logged_as="dtype", syntax=Syntax.WORD
    )  # None: the task's own
    shape: dict[str, Any] = _problem(dict, logged_as="shape")
    allow_tf32: bool | None = _harmless(None)  # None: as torch and the task leave it
    backward: bool = _problem(False)  # measure the gradient
    # Of those that the file lists: or "all", or one by its index.
    shapes: str = _incidental("largest", listed=False, syntax=Syntax.WORD)
    # A function's name, or a lambda.
    library: str | None = setting(None, syntax=Syntax.CODE, needs=needs.LIBRARY)
    floor_us: float | None = _harmless(None)  # for a task whose floor comes from a model of its own
    # For graders.
    reference: str | None = _harmless(None)
    args: tuple[str, ...] = ()  # the reference's extra arguments, as Python
    unit: str | None = _harmless(None)
    # For definitions.
    workloads: str | None = setting(
        None, role=Role.INCIDENTAL, syntax=Syntax.FILE, fixed_in_replay=True
    )
    # For task=expr.
    expr: str | None = setting(None, syntax=Syntax.CODE, fixed_in_replay=True)
    inputs: dict[str, Any] = _harmless(dict, fixed_in_replay=True, needs=needs.EXPRESSION)
    # For task=hf and task=timm.
    model: str | None = _problem(None, listed=True, fixed_in_replay=True)
    phase: str = _problem("prefill", listed=True, syntax=Syntax.WORD, fixed_in_replay=True)
    remote_code: bool = setting(False, role=Role.INCIDENTAL, fixed_in_replay=True)

    def __post_init__(self) -> None:
        if self.phase not in _PHASES:
            raise unknown("phase", self.phase, _PHASES)
        require_positive("task.floor_us", self.floor_us)
        if not re.fullmatch("largest|all|[0-9]+", self.shapes):
            raise BadInput(f"task.shapes is largest, all or an index, not {self.shapes!r}.")
        if self.unit not in (None, "flops", "bytes"):
            raise BadInput(f"task.unit is flops or bytes, not {self.unit!r}.")

    @property
    def title(self) -> str:
        name = PurePath(self.model).name if self.model else self.name
        name = name if self.phase == "prefill" else f"{name} {self.phase}"
        return f"{name} backward" if self.backward else name


@dataclass(frozen=True)
class Hardware:
    """A datasheet or, without `memory_gbps`, the device present with measured ceilings."""

    name: str = _choice("", logged_as="hardware")
    device_names: tuple[str, ...] = _incidental((), needs=needs.DATASHEET)
    memory_gbps: float | None = _incidental(None)
    tflops: dict[str, float] = _incidental(dict)
    cache_mb: float | None = _incidental(None, needs=needs.DATASHEET)
    shared_kb: float | None = _incidental(None, needs=needs.DATASHEET)
    # A link belongs to the host, not to the card. This is a cautious figure for PCIe.
    link_gbps: float = _incidental(50.0)
    # Time on whatever is present, and never project.
    any_device: bool = _incidental(False, needs=needs.DATASHEET)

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
        """Whether it is the classic recipe, which gives a grader only the peak of its own unit."""
        return self.name == "h200_classic"

    @property
    def is_datasheet(self) -> bool:
        return self.memory_gbps is not None


EVERY_LIBRARY = "libraries"  # among the incumbents, it stands for each kernel library that fits
_USUAL = ("eager", "compile", "max_autotune", "library", "autocast", "rewritten", EVERY_LIBRARY)
OF_TORCH = (*_USUAL[:-1], "max_autotune_graphs")  # the incumbents that are no kernel library
# A user's own incumbent cannot have these names. It may have a library's, whose place it takes.
_RESERVED = (
    *(*_USUAL, "max_autotune_graphs", "all", "quick", "classic", "none"),
    # Logged names begin with these, as they do with an incumbent's.
    *("baseline", "candidate", "gate", "harness", "mlflow", "shape", "source", "sweep"),
)


@dataclass(frozen=True)
class Incumbents:
    name: str = _choice("", logged_as="incumbent")
    names: tuple[str, ...] = _harmless((), logged=Logged.NEVER)  # each has its own tags
    # Stop once the tier is T4, which no other incumbent can change.
    until_t4: bool = _incidental(False, listed=False)
    # The user's own, by name: /absolute/FILE, /absolute/FILE:FUNCTION or package.module:function.
    extra: dict[str, str] = setting(dict, role=Role.INCIDENTAL, syntax=Syntax.PATH)

    def __post_init__(self) -> None:
        for name in self.extra:
            require_extra_name(name)


def require_extra_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise BadInput(
            f"{name!r} in incumbent.extra is not a name. Begin with a letter, and use up to 64 "
            "letters, digits and underscores."
        )
    if name.lower() in _RESERVED:
        raise BadInput(f"the harness uses the name {name}. Give incumbent.extra.{name} another.")


def split_module(reference: str) -> tuple[str, str] | None:
    """Splits package.module:function into its two parts. Returns None for a file."""
    match = re.fullmatch(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)", reference)
    is_file = not match or re.search(r"\.(py|cu|cpp|cc|so|json)$", match[1], re.IGNORECASE)
    return (match[1], match[2]) if match and not is_file else None


@dataclass(frozen=True)
class Candidate:
    """A kernel to be judged. Without a name there is none."""

    name: str = setting("", role=Role.CANDIDATE, logged_as="candidate")
    # FILE, FILE:NAME or package.module:function. None: the harness's own challenger.
    path: str | None = setting(None, role=Role.CANDIDATE, syntax=Syntax.PATH)
    factory: bool = _of_a_kernel(False)  # NAME takes the shape, and returns the kernel
    out_param: bool = _of_a_kernel(False)  # it writes into trailing arguments
    zeroed: bool = _of_a_kernel(False)  # and those start as zeros
    args: dict[str, Any] = field(default_factory=dict)
    seeds: int = _of_a_kernel(3)  # checked before it is timed
    timed: bool = _of_a_kernel(True)  # or else it is only checked

    def __post_init__(self) -> None:
        require_positive("candidate.seeds", self.seeds)
        for name in self.args:
            if not name.isidentifier():
                raise BadInput(f"{name!r} in candidate.args is not the name of an argument.")

    @property
    def function(self) -> str | None:
        return split_function(self.path or "")[1]


def split_function(path: str) -> tuple[str, str | None]:
    """Splits FILE:NAME into its two parts. A colon elsewhere in a path is part of it."""
    match = re.fullmatch(r"(.*\.\w+):([\w${}.]+)", path, re.DOTALL)
    return (match[1], match[2]) if match and not match[2].endswith(".py") else (path, None)


@dataclass(frozen=True)
class Gate:
    """The time that a candidate must keep up with."""

    name: str = _incidental("")
    reference_us: float | None = _incidental(None)
    run: str | None = _incidental(None)
    incumbent: bool = _incidental(False)
    headroom: float | None = _incidental(None)  # the most that its time may be over the floor
    table: str | None = setting(None, role=Role.INCIDENTAL, syntax=Syntax.PATH)
    step: str | None = _incidental(None, syntax=Syntax.WORD, needs=needs.GATE)
    tolerance: float = _incidental(1.3, needs=needs.REFERENCE_TIME)

    def __post_init__(self) -> None:
        require_positive("gate.reference_us", self.reference_us)
        require_positive("gate.headroom", self.headroom)
        require_positive("gate.tolerance", self.tolerance)
        if len(self.kinds) > 1:
            raise BadInput(f"a gate has one reference time. Choose {' or '.join(self.kinds)}.")

    @property
    def kinds(self) -> list[str]:
        keys = "reference_us", "run", "table", "headroom"
        given = [key for key in keys if getattr(self, key) is not None]
        if self.incumbent:
            given.append("incumbent")
        return [f"gate.{key}" for key in given]


@dataclass(frozen=True)
class TimerSettings:
    name: str = _choice("trace", role=Role.INSTRUMENT, logged_as="timer")
    # The bare timers, best_of and loop. None: the recipe's own count.
    warmup: int | None = _harmless(None, needs=needs.BARE_TIMER)
    calls: int | None = _harmless(None, needs=needs.BARE_TIMER)
    # The other timers sample until every median is known to `stable_pct`, or `max_s` is spent.
    min_samples: int = _harmless(10, needs=needs.SAMPLES)
    stable_pct: float = _harmless(0.3, needs=needs.SAMPLES)
    max_s: float = _harmless(2.0, needs=needs.SAMPLES)

    def __post_init__(self) -> None:
        require_not_negative("timer.warmup", self.warmup)
        for key in ("calls", "min_samples", "stable_pct", "max_s"):
            require_positive(f"timer.{key}", getattr(self, key))


@dataclass(frozen=True)
class Tolerance:
    """How an answer is checked. `rtol` and `atol` replace the default bound on its error."""

    rtol: float | None = _harmless(None)
    atol: float | None = _harmless(None)
    hard: bool = _of_a_kernel(False)  # a candidate that fails on hard inputs is wrong

    def __post_init__(self) -> None:
        require_not_negative("check.rtol", self.rtol)
        require_not_negative("check.atol", self.atol)

    @property
    def has_bounds(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True)
class Env:
    """The interpreter that measures, and its compiler's settings."""

    name: str = _incidental("default", logged_as="env")
    # None: the one that runs the harness.
    python: str | None = setting(None, role=Role.COMPILER, syntax=Syntax.PATH)
    torch: str | None = _version(None)
    triton: str | None = _version(None)
    packages: tuple[str, ...] = setting((), role=Role.COMPILER)
    index_url: str | None = setting(None, role=Role.COMPILER, needs=needs.INSTALL)
    # Versions for whatever gets installed. A replay puts here what its run had.
    constraints: tuple[str, ...] = setting(
        (), role=Role.INCIDENTAL, listed=False, needs=needs.INSTALL
    )
    # Build it afresh, with the newest versions that fit. Those are logged.
    renew: bool = _incidental(False, logged=Logged.NEVER, only_where=True, needs=needs.INSTALL)
    vars: dict[str, str] = field(default_factory=dict)
    # Inductor's config, dotted. It is not harmless: some options name a compiler to start.
    inductor: dict[str, Any] = setting(dict, needs=needs.COMPILER)

    def __post_init__(self) -> None:
        for key, version in self.pins.items():
            if not re.fullmatch(r"\d+(\.\d+)+[\w.]*(\+[\w.]+)?", version):
                raise BadInput(f"env.{key} must be a version such as 2.13.0, not {version!r}.")
        for package in (*self.packages, *self.constraints):
            if not package.strip() or package.lstrip().startswith("-"):
                raise BadInput(f"env.packages holds {package!r}, which is not a requirement.")
        for address in (self.index_url or "", *self.packages, *self.constraints):
            if re.search(r"https?://[^/\s]*@|[?&](token|password|secret|api_key)=", address):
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
    preset: str | None = _incidental(None, fixed_in_replay=True)
    seed: int = _incidental(0, logged=Logged.ALWAYS)
    repeats: int = _incidental(1)  # trials, each in a process of its own
    # Of compiled code. "cold" compiles and tunes afresh.
    cache: str = _incidental("warm", syntax=Syntax.WORD, needs=needs.COMPILER)
    counters: bool = _incidental(False)  # read the hardware's, with Nsight Compute
    timeout_s: float = _incidental(300.0)
    label: str | None = _incidental(None)
    experiment: str = _incidental("headroom", logged=Logged.NEVER, only_where=True)
    # These two are logged as tags.
    tags: dict[str, str] = _incidental(dict, logged=Logged.NEVER)
    notes: str | None = _incidental(None, logged=Logged.NEVER)

    def __post_init__(self) -> None:
        require_positive("timeout_s", self.timeout_s)
        require_positive("repeats", self.repeats)
        require_user_tags(self.tags, self.notes)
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
        if self.gate.kinds and not self.candidate.timed:
            raise BadInput("a gate needs a time, and candidate.timed=false gives none.")
        if self.gate.incumbent and not (self.incumbent.names or self.incumbent.extra):
            raise BadInput("gate=incumbent has no reference time with incumbent=none.")


def default_request() -> Request:
    """Returns what conf/config.yaml composes to, apart from the task, for callers without Hydra."""
    return Request(hardware=Hardware("auto"), incumbent=Incumbents("all", _USUAL))
