"""One run that is still to be made."""

from dataclasses import dataclass, field

from harness.core.request import Request
from harness.core.spec import GateTime, Spec


@dataclass(frozen=True)
class Point:
    """One run to be made. It has a request, or the reason why it cannot be measured."""

    settings: dict[str, str] = field(default_factory=dict)  # as they were typed
    request: Request | None = None
    refusal: str | None = None
    stored: Spec | None = None  # of a replayed run, in place of its files as they are now
    gate_times: tuple[GateTime, ...] = ()  # looked up already, for a job that has no store
    tags: dict[str, str] = field(default_factory=dict)
