"""Sorts the profiler's records into calls, and turns those into a Timing."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from harness.core.measurement import Kernel, Launch, Timing

_MOST_LAUNCHES = 5000


class LostRecords(RuntimeError):
    pass


@dataclass(frozen=True)
class Record:
    """One kernel, copy or fill on the device."""

    launch: int  # the correlation id, which counts up in the host's order of launching
    name: str
    stream: int
    start_ns: int
    end_ns: int


def split_calls(records: list[Record], launches: set[int], calls: int) -> list[list[Record]]:
    """Returns the records launched between each pair of markers, on any stream and however late.

    The last launch is a marker, and the others are known by its name and stream. `launches` are the
    kernel launches that the host was seen to make.
    """
    ordered = sorted(records, key=lambda record: record.launch)
    marker = (ordered[-1].name, ordered[-1].stream) if ordered else None
    marks = [i for i, record in enumerate(ordered) if (record.name, record.stream) == marker]
    if len(marks) != 2 * calls:
        raise LostRecords(f"the profiler returned {len(marks)} of {2 * calls} markers")
    first = ordered[marks[0]].launch
    if lost := {each for each in launches if each > first} - {each.launch for each in ordered}:
        raise LostRecords(f"the profiler lost {len(lost)} kernel records")
    return [ordered[start + 1 : end] for start, end in zip(marks[::2], marks[1::2], strict=True)]


def timing_of(calls: list[list[Record]]) -> Timing:
    if not all(calls):
        raise RuntimeError("the call launched nothing on the GPU, so there is nothing to time")
    spans_ns = [max(r.end_ns for r in call) - min(r.start_ns for r in call) for call in calls]
    kernels, typical = _kernels(calls), calls[spans_ns.index(statistics.median_low(spans_ns))]
    return Timing(
        samples_us=tuple(span / 1e3 for span in spans_ns),
        busy_us=tuple(_busy_ns(call) / 1e3 for call in calls),
        kernels=kernels,
        launches=_launches(typical, kernels),
    )


def _launches(call: list[Record], kernels: tuple[Kernel, ...]) -> tuple[Launch, ...]:
    indices = {kernel.name: index for index, kernel in enumerate(kernels)}
    first_ns = min(record.start_ns for record in call)
    return tuple(
        Launch(
            indices[r.name], r.stream, (r.start_ns - first_ns) / 1e3, (r.end_ns - r.start_ns) / 1e3
        )
        for r in call[:_MOST_LAUNCHES]
    )


def _busy_ns(call: list[Record]) -> int:
    """Returns the time during which anything ran. Overlapping kernels count once."""
    busy = reached = 0
    for record in sorted(call, key=lambda record: record.start_ns):
        busy += max(0, record.end_ns - max(record.start_ns, reached))
        reached = max(reached, record.end_ns)
    return busy


def _kernels(calls: list[list[Record]]) -> tuple[Kernel, ...]:
    durations_ns: dict[str, list[list[int]]] = defaultdict(lambda: [[] for _ in calls])
    for index, call in enumerate(calls):
        for record in call:
            durations_ns[record.name][index].append(record.end_ns - record.start_ns)
    return tuple(
        Kernel(name, statistics.fmean(map(len, each)), statistics.median(map(sum, each)) / 1e3)
        for name, each in durations_ns.items()
    )
