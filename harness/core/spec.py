"""Everything needed to measure a task again."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from harness.core.regions import Region
from harness.core.request import Request
from harness.core.work import Waste, Work
from harness.system.errors import BadInput

# Of everything that is stored: Specs, Measurements, the journal and exports.
FORMAT_VERSION = 1


class NewerFormat(BadInput):
    pass


def require_known_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormat(f"a newer harness stored this (format {version}). Upgrade to read it.")


@dataclass(frozen=True)
class Sources:
    """A task's or a kernel's code: its file, and what it imports from beside itself."""

    entry: str
    texts: dict[str, str]  # by path relative to `folder`
    folder: str | None = None  # None for a built-in one
    binary: str | None = None  # the entry in base64, if it is a compiled library

    @property
    def sha256(self) -> str:
        whole = json.dumps(self.texts, sort_keys=True) + (self.binary or "")
        return hashlib.sha256(whole.encode()).hexdigest()


@dataclass(frozen=True)
class GateTime:
    """A gate's reference time. None stands for what its source does not say."""

    time_us: float
    origin: str  # such as "times.csv, line 7"
    shape: dict[str, str] = field(default_factory=dict)  # by lower-case name
    step: str | None = None
    task: str | None = None
    device: str | None = None
    dtype: str | None = None
    timer: str | None = None


@dataclass(frozen=True)
class Spec:
    request: Request
    sources: Sources
    dtype: str
    shape: dict[str, Any]
    work: Work
    tensor_bytes: int = 0  # inputs and outputs, as far as they are known without allocating
    listed_shape: int = 0  # which of the shapes that the file lists
    work_source: str = "declared"  # or counted, or counted_on_data
    unit: str | None = None  # of work that was declared as one number
    warnings: tuple[str, ...] = ()
    candidate: Sources | None = None
    gate_time: GateTime | None = None
    format_version: int = FORMAT_VERSION
    # Of the user's own incumbents, by name. An installed package's code is not stored.
    extra: dict[str, Sources] = field(default_factory=dict)
    region: Region | None = None  # if it is one of a model's
    # The kinds that its reference has. None if that can be recorded only when it is timed.
    patterns: tuple[str, ...] | None = None
    work_as_written: Work | None = None  # where `work` is that of a cheaper order
    waste: tuple[Waste, ...] = ()  # as far as it shows without timing anything

    @property
    def reference_work(self) -> Work:
        """That of the reference itself, whose products set the error bounds and heat the card."""
        return self.work_as_written or self.work

    @property
    def is_built_in(self) -> bool:
        asked = self.request.task
        return not (asked.path or asked.expr or asked.model or self.region)

    @property
    def spans_devices(self) -> bool:
        """Such a task is projected, since a worker has one GPU."""
        return self.unit == "link_bytes"
