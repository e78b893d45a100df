"""The kernels that each implementation launched: as a table, and as a trace for Perfetto."""

import json
from typing import Any

from harness.core.figures import digits
from harness.core.kernel_names import short_kernel_name
from harness.core.kernels import Resources
from harness.core.measurement import Kernel
from harness.core.results import Result
from harness.report.formats import csv_text

_RESOURCES = (
    *("blocks", "threads", "registers", "spill_bytes", "shared_bytes", "occupancy_pct", "waves"),
    "tensor_cores",
)


def with_shares(result: Result) -> list[tuple[Kernel, float]]:
    """Returns each kernel with its percentage of the call's time, the longest first."""
    kernels = sorted(result.kernels, key=lambda kernel: -kernel.time_us)
    # Kernels that overlap add up to more than the call.
    whole_us = max(result.time_us or 0, sum(kernel.time_us for kernel in kernels))
    return [(kernel, 100 * kernel.time_us / whole_us) for kernel in kernels]


def kernel_table(results: list[Result]) -> str:
    """Returns the kernels as CSV, or nothing where the timer does not see kernels."""
    rows = [
        (
            *(result.name, kernel.name, kernel.launches, round(kernel.time_us, 3), round(share, 1)),
            *_resource_cells(_resources_of(result, kernel)),
        )
        for result in results
        for kernel, share in with_shares(result)
    ]
    headers = "implementation", "kernel", "launches", "time_us", "share_pct", *_RESOURCES
    return csv_text(headers, rows) if rows else ""


def resources_text(result: Result, kernel: Kernel) -> str:
    if not (own := _resources_of(result, kernel)):
        return ""
    said = [f"{own.blocks:,} × {own.threads} threads", f"{own.registers} registers"]
    said += [f"{own.spill_bytes:,} B spilled"] if own.spill_bytes else []
    said += [f"{own.shared_bytes:,} B shared"] if own.shared_bytes else []
    said += [f"{own.occupancy_pct:.0f}% occupancy", f"{digits(own.waves, 2)} waves"]
    return ", ".join(said + (["tensor cores"] if own.tensor_cores else []))


def _resources_of(result: Result, kernel: Kernel) -> Resources | None:
    """Returns those of its longest grid, if it is launched with several."""
    return next((each for each in result.resources if each.name == kernel.name), None)


def _resource_cells(resources: Resources | None) -> tuple[object, ...]:
    cells = (getattr(resources, key, None) for key in _RESOURCES)
    return tuple(round(each, 3) if isinstance(each, float) else each for each in cells)


def kernel_trace(results: list[Result]) -> str:
    """Returns a typical call of each result, all from time zero, in the Trace Event format."""
    events: list[dict[str, Any]] = []
    for process, result in enumerate((each for each in results if each.time_us), start=1):
        timing = result.timings[0]
        # Perfetto takes a thread's number to be unique among all processes.
        own = {"pid": process, "tid": 1000 * process}
        events += [
            {"ph": "M", **own, "name": "process_name", "args": {"name": result.name}},
            {"ph": "M", **own, "name": "thread_name", "args": {"name": "whole call"}},
            {"ph": "X", **own, "name": result.name, "ts": 0, "dur": result.time_us},
        ]
        threads: dict[int, dict[str, int]] = {}
        for launch in timing.launches:
            if launch.stream not in threads:
                threads[launch.stream] = own | {"tid": own["tid"] + len(threads) + 1}
                title = {"name": "thread_name", "args": {"name": f"stream {launch.stream}"}}
                events.append({"ph": "M", **threads[launch.stream], **title})
            name = timing.kernels[launch.kernel].name
            span = {"ts": launch.start_us, "dur": launch.time_us, "args": {"kernel": name}}
            events.append(
                {"ph": "X", **threads[launch.stream], "name": short_kernel_name(name), **span}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}) if events else ""
