"""A gate's reference time, and what it belongs to."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GateTime:
    """None stands for what its source does not say."""

    time_us: float
    origin: str  # such as "times.csv, line 7"
    shape: dict[str, str] = field(default_factory=dict)  # by lower-case name
    step: str | None = None
    task: str | None = None
    device: str | None = None
    dtype: str | None = None
    timer: str | None = None
