"""A run as reports read it: a typed field for each logged name that they show."""

# Its defaults are calls that give a dataclass field.
# ruff: noqa: RUF009

from dataclasses import dataclass
from typing import TypeVar

from harness.core.implementations import LoggedImplementation, implementation_named
from harness.core.logged_fields import (
    derived,
    metric,
    nested,
    param,
    params_under,
    read_record,
    tag,
    tag_lines,
    tag_names,
)
from harness.core.request import Gate
from harness.core.run import Run

T = TypeVar("T", bound="LoggedRun")


@dataclass(frozen=True, kw_only=True)
class LoggedCandidate:
    name: str = param("candidate")  # empty if none was asked for
    args: dict[str, str] = derived(lambda run: params_under(run, "candidate.args."))
    status: str = tag("candidate.status")  # empty if none was judged
    reason: str = tag("candidate.reason")
    why: str = tag("candidate.why")
    where: str = tag("candidate.where")
    fragile: tuple[str, ...] = tag_lines("candidate.fragile")
    own_pct: float | None = metric("candidate.own_pct")
    time_us: float | None = metric("candidate.time_us")
    headroom: float | None = metric("candidate.headroom")
    gbps: float | None = metric("candidate.gbps")
    tflops: float | None = metric("candidate.tflops")
    speedup_low: float | None = metric("candidate.speedup_low")
    speedup_high: float | None = metric("candidate.speedup_high")
    recovered_pct: float | None = metric("candidate.recovered_pct")

    @property
    def is_rejected(self) -> bool:
        return self.status not in ("", "ok")


@dataclass(frozen=True, kw_only=True)
class LoggedGate:
    result: str = tag("gate")  # pass or fail. Empty without a gate
    origin: str = tag("gate.origin")
    reference_us: float | None = metric("gate.reference_us")
    headroom: str = param("gate.headroom")
    tolerance: float = derived(lambda run: float(run.params.get("gate.tolerance", Gate.tolerance)))


def _patterns_of(run: Run) -> tuple[str, ...]:
    """Returns every kind or, for a run from before those were logged, the rewritten ones."""
    names = run.tags.get("patterns") or run.tags.get("rewritten.patterns", "")
    return tuple(filter(None, names.split(",")))


@dataclass(frozen=True, kw_only=True)
class LoggedRun(Run):
    """A Run with typed fields. It is private, so it can have fields that Run must not get."""

    task: str = param("task")
    dtype: str = param("dtype")
    label: str = param("label")
    hardware: str = param("hardware")
    device: str = param("device")  # empty if nothing was timed
    architecture: str = param("architecture")
    cuda: str = param("cuda")
    torch: str = param("torch")
    triton: str = param("triton")
    timer: str = param("timer")
    incumbent: str = param("incumbent")  # the choice that was made, such as "all"

    flops: float | None = metric("flops")
    flops_as_written: float | None = metric("flops_as_written")
    bytes: float | None = metric("bytes")
    intensity: float | None = metric("intensity")
    work_source: str = tag("work")
    unit: str = tag("unit")
    ceilings: str = tag("ceilings")  # where they came from
    size: str = tag("size")
    memory_floor_us: float | None = metric("memory_floor_us")
    compute_floor_us: float | None = metric("compute_floor_us")
    reachable_us: float | None = metric("reachable_us")
    why_unreachable: str = tag("reachable.why")  # empty if the floor can nearly be reached
    link_floor_us: float | None = metric("link_floor_us")

    best: str = tag("best")
    why: str = tag("why")
    gbps: float | None = metric("gbps")
    tflops: float | None = metric("tflops")
    memory_pct: float | None = metric("memory_pct")
    compute_pct: float | None = metric("compute_pct")
    torch_best: str = tag("torch_best")
    torch_tier: str = tag("torch_tier")
    torch_headroom: float | None = metric("torch_headroom")
    likely_tier: str = tag("likely_tier")
    likely_us: float | None = metric("likely_us")
    untried: tuple[str, ...] = tag_names("untried")
    patterns: tuple[str, ...] = derived(_patterns_of)
    library_call: str = tag("library.call")

    candidate: LoggedCandidate = nested(LoggedCandidate)
    gate: LoggedGate = nested(LoggedGate)

    error: str = tag("error")
    waste: tuple[str, ...] = tag_lines("waste")
    warnings: tuple[str, ...] = tag_lines("warnings")
    notes: str = tag("notes")
    sweep_id: str = tag("sweep")

    @classmethod
    def of(cls: type[T], run: Run) -> T:
        return read_record(cls, run)

    @property
    def place(self) -> str:
        """The device that it was timed on, or else the hardware that it was projected for."""
        return self.device or self.hardware

    @property
    def beats_torch(self) -> bool:
        """Whether the best incumbent is none of torch's own."""
        return self.torch_best not in ("", self.best)

    def implementation(self, name: str) -> LoggedImplementation:
        return implementation_named(self, name)
