"""The kernels that each implementation launched: as a table, and as a trace for Perfetto."""

import json
from typing import Any

from harness.core.kernel_names import short_kernel_name
from harness.core.measurement import Kernel
from harness.core.results import Result
from harness.report.formats import csv_text


def with_shares(result: Result) -> list[tuple[Kernel, float]]:
    """Returns each kernel with its percentage of the call's time, the longest first."""
    kernels = sorted(result.kernels, key=lambda kernel: -kernel.time_us)
    # Kernels that overlap add up to more than the call.
    whole_us = max(result.time_us or 0, sum(kernel.time_us for kernel in kernels))
    return [(kernel, 100 * kernel.time_us / whole_us) for kernel in kernels]


def kernel_table(results: list[Result]) -> str:
    """Returns the kernels as CSV, or nothing where the timer does not see kernels."""
    rows = [
        (result.name, kernel.name, kernel.launches, round(kernel.time_us, 3), round(share, 1))
        for result in results
        for kernel, share in with_shares(result)
    ]
    headers = "implementation", "kernel", "launches", "time_us", "share_pct"
    return csv_text(headers, rows) if rows else ""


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
