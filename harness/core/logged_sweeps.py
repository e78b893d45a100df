"""Sweeps, rankings and audits as reports read them."""

# Its defaults are calls that give a dataclass field.
# ruff: noqa: RUF009

from dataclasses import dataclass

from harness.core.logged_fields import derived, metric, param, params_under, tag, tag_names
from harness.core.logged_run import LoggedRun
from harness.core.run import SEARCH, Run


@dataclass(frozen=True, kw_only=True)
class LoggedSweep(LoggedRun):
    """A sweep's parent."""

    search_aim: str = tag(SEARCH)  # such as "maximize headroom". Empty unless it is a search
    leaderboard_folder: str = tag("leaderboard")  # empty unless it is a leaderboard


@dataclass(frozen=True, kw_only=True)
class LoggedRanking(LoggedRun):
    """The parent of a model's regions. A time is of one call of the whole model."""

    obstacle: str = tag("rank.obstacle")  # why kernels cannot be put into the model
    model_us: float | None = metric("model_us")
    model_busy_us: float | None = metric("model_busy_us")
    compiled_us: float | None = metric("model_compiled_us")
    compiled_busy_us: float | None = metric("model_compiled_busy_us")
    regions_us: float | None = metric("regions_us")  # None if no region was timed
    regions_floor_us: float | None = metric("regions_floor_us")
    switch_us: float | None = metric("switch_us")
    new_kernel_us: float | None = metric("kernel_us")
    predicted_us: float | None = metric("predicted_us")
    applied_us: float | None = metric("applied_us")
    applied_busy_us: float | None = metric("applied_busy_us")
    applied_eager_us: float | None = metric("applied_eager_us")
    trace_device: str = tag("trace.device")  # empty unless it is of a profiler's trace
    is_elsewhere: bool = derived(lambda run: "trace.elsewhere" in run.tags)  # than it was timed
    trace_steps: int = derived(lambda run: int(run.tags.get("trace.steps", 0)))

    @property
    def own_us(self) -> float | None:
        """The time that its regions should add up to."""
        return None if self.is_elsewhere else self.model_busy_us or self.model_us


@dataclass(frozen=True, kw_only=True)
class LoggedRegion(LoggedRun):
    """The run of one of a model's regions."""

    region: str = param("region")
    modules: str = tag("modules")
    # If it is in only one of two cuts: the pattern's region, and "whole" or "split".
    cut_of: str = tag("cut.of")
    cut_way: str = tag("cut.way")
    cut_regions: int = derived(lambda run: int(run.tags.get("cut.regions", 0)))  # in that cut
    calls: float | None = metric("calls")
    eager_us: float | None = metric("eager.time_us")  # of one call
    switch_us: float | None = metric("switch_us")  # what an existing kernel saves, over all calls
    new_kernel_us: float | None = metric("kernel_us")  # what is left after that, over all calls
    phase: str = tag("region.phase")
    why_no_task: str = tag("region.no_task")
    operator: str = tag("trace.operator")
    made_up: tuple[str, ...] = tag_names("trace.made_up")
    trace_kind: str = tag("trace.kind")
    trace_us: float | None = metric("trace_us")  # over all calls
    trace_floor_us: float | None = metric("trace_floor_us")  # on the trace's card, over all calls

    def over_all_calls(self, for_one: float | None) -> float:
        return (self.calls or 0) * (for_one or 0)


def _flaws_in(run: Run) -> dict[str, str]:
    names = filter(None, run.tags.get("flaws", "").split(","))
    return {name: run.tags.get(f"flaws.{name}", "") for name in names}


@dataclass(frozen=True, kw_only=True)
class LoggedSizing(LoggedRun):
    """The run of one task of an audit."""

    path: str = param("task.path")
    shape: dict[str, str] = derived(lambda run: params_under(run, "shape."))
    grow_dim: str = tag("grow.dim")
    grow_size: float | None = metric("grow.size")
    grow_bytes: float | None = metric("grow.bytes")
    flaws: dict[str, str] = derived(_flaws_in)  # each with its evidence
    why_unsearched: str = tag("flaws.unsearched")
