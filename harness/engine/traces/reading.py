"""Reads the events of a profiler's JSON that matter here, and drops the rest as it goes."""

import gzip
import json
import math
import sys
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness.system.errors import BadInput
from harness.system.limits import MOST_TRACE_BYTES

MODULE, OPTIMISER = "nn.Module: ", "Optimizer.step#"
HOW_TO_RECORD = (
    "Record one with torch.profiler.profile(record_shapes=True), and save it with "
    "export_chrome_trace(FILE)."
)
# Each with the names that older releases of torch gave it.
_OPERATORS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_BLOCK_BYTES = 2**24

Thread = tuple[Any, Any]


class Call(NamedTuple):
    """An operator with what the profiler noted of each argument. A part may be missing."""

    name: str
    sizes: tuple[Any, ...] = ()
    types: tuple[str, ...] = ()
    strides: tuple[Any, ...] = ()
    values: tuple[str, ...] = ()  # of numbers and lists of numbers, as text
    is_generated: bool = False  # a kernel of Inductor's


class HostEvent(NamedTuple):
    start_us: float
    duration_us: float
    call: Call | None  # None for a launch
    link: int | None  # a launch's correlation id, or an operator's external id


class DeviceEvent(NamedTuple):
    start_us: float
    duration_us: float
    name: str
    grid: tuple[int, ...]
    device: Any
    correlation: int | None
    operator: int | None  # its external id


@dataclass
class Trace:
    host: dict[Thread, list[HostEvent]] = field(default_factory=lambda: defaultdict(list))
    device: list[DeviceEvent] = field(default_factory=list)
    graph_launches: set[int] = field(default_factory=set)  # by correlation id
    cards: dict[Any, str] = field(default_factory=dict)  # the drivers' names, by device
    steps: int = 0  # that the profiler's schedule marked
    has_shapes: bool = False
    has_strides: bool = False


def read_trace(path: Path) -> Trace:
    """Reads a trace, gzipped or not. Raises BadInput for any other file."""
    collector = _Collector()
    try:
        # Kineto copies names into the file as they are, control characters and all.
        whole = json.loads(_bytes_in(path), object_hook=collector.take, strict=False)
        cards = whole.get("deviceProperties") or () if isinstance(whole, dict) else ()
        collector.trace.cards = {each.get("id"): str(each.get("name", "")) for each in cards}
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"cannot read {path}: {cause}.") from error
    except json.JSONDecodeError as error:
        where = f"{error.msg}, at line {error.lineno}"
        raise BadInput(f"{path} is not JSON, or was cut short ({where}).") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {str(error)[:100]}"
        raise BadInput(f"{path} is no trace of torch.profiler's ({cause}).") from None
    if not (collector.trace.host or collector.trace.device):
        raise BadInput(f"{path} has no operator or kernel of a profiler's. {HOW_TO_RECORD}")
    return collector.trace


def _bytes_in(path: Path) -> bytearray:
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a file. Name one trace.")
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
        data = bytearray()
        while block := source.read(_BLOCK_BYTES):
            data += block
            if len(data) > MOST_TRACE_BYTES:
                most = f"{MOST_TRACE_BYTES // 2**30} GiB unpacked"
                raise BadInput(f"{path} is larger than {most}. Record fewer steps, or no stacks.")
    return data


class _Collector:
    def __init__(self) -> None:
        self.trace = Trace()
        self._calls: dict[Call, Call] = {}  # so that equal ones share their memory

    def take(self, event: dict[str, Any]) -> dict[str, Any] | None:
        """Keeps what matters of an event, and returns any other object of the file as it is."""
        if "ph" not in event:
            return event
        if event["ph"] != "X":
            return None
        category, name = str(event.get("cat")).lower(), str(event["name"])
        args = event.get("args") or {}
        external = args.get("External id", args.get("external id"))
        if category in _ON_THE_DEVICE:
            grid, device = tuple(args.get("grid") or ()), args.get("device", event.get("pid"))
            times, links = _times_of(event), (args.get("correlation"), external)
            self.trace.device.append(DeviceEvent(*times, sys.intern(name), grid, device, *links))
        elif category in _LAUNCHES:
            self._add(event, None, args.get("correlation"))
            if "GraphLaunch" in name:
                self.trace.graph_launches.add(args.get("correlation", 0))
        elif name.startswith("ProfilerStep#"):
            self.trace.steps += category != "gpu_user_annotation"
        elif name.startswith((MODULE, OPTIMISER)) and category != "gpu_user_annotation":
            self._add(event, self._shared(Call(name)), None)
        elif category in _OPERATORS:
            self._add(event, self._call(name, args), external)
        return None

    def _add(self, event: dict[str, Any], call: Call | None, link: int | None) -> None:
        kept = HostEvent(*_times_of(event), call, link)
        self.trace.host[str(event.get("pid")), str(event.get("tid"))].append(kept)

    def _call(self, name: str, args: dict[str, Any]) -> Call:
        sizes = args.get("Input Dims", args.get("Input dims"))
        self.trace.has_shapes |= sizes is not None
        self.trace.has_strides |= "Input Strides" in args
        noted = sizes, *map(args.get, ("Input type", "Input Strides", "Concrete Inputs"))
        parts = [_frozen(each) if isinstance(each, list) else () for each in noted]
        is_generated = "kernel_backend" in args or name.startswith("triton_")
        return self._shared(Call(name, parts[0], parts[1], parts[2], parts[3], is_generated))

    def _shared(self, call: Call) -> Call:
        if call not in self._calls:
            _require_sound(call)
        return self._calls.setdefault(call, call)


def _require_sound(call: Call) -> None:
    """Raises ValueError unless each argument has a type's name, and sizes that fit it."""
    for name, sizes in zip(call.types, call.sizes, strict=False):
        is_list = name == "TensorList" or any(isinstance(each, tuple) for each in sizes)
        numbers = [size for each in (sizes if is_list else [sizes]) for size in each]
        if type(name) is not str or set(map(type, numbers)) - {int}:
            raise ValueError(f"the sizes of {call.name} are not lists of integers")


def _times_of(event: dict[str, Any]) -> tuple[float, float]:
    if event.get("ts") is None or event.get("dur") is None:
        raise ValueError(f"{str(event['name'])[:60]} has no start or no duration")
    start_us, duration_us = float(event["ts"]), float(event["dur"])
    if not math.isfinite(start_us + duration_us):
        raise ValueError("an event's time is not finite")
    return start_us, max(0.0, duration_us)  # the profiler gives -1 for what it saw no end of


def _frozen(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_frozen(each) if type(each) is list else each for each in items])
