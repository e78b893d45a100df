"""What an audit finds for one task."""

from dataclasses import dataclass, field

from harness.core.spec import Spec


@dataclass(frozen=True)
class Growth:
    """A suggestion for a task that is too small."""

    dim: str
    size: int
    floor_us: float
    tensor_bytes: int  # of the inputs and outputs at that size. 0 if not known


@dataclass(frozen=True)
class Sizing:
    spec: Spec | None = None
    growth: Growth | None = None
    error: str = ""
    kind: str = ""  # the error's type
    applies: bool = True  # False for a sound task that has no floor
    flaws: dict[str, str] = field(default_factory=dict)  # what was seen, by the flaw's name
    unsearched: str = ""  # why flaws could not be looked for
