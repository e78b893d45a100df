"""Collects the GPU's own records through torch's profiler, between markers."""

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.autograd.profiler import profile

from harness.engine.internals import spin_function
from harness.engine.timing.timers._records import Record


class Tracer:
    def __init__(self) -> None:
        # Markers go on a stream of their own, to tell them from a task's spin kernels.
        self._marker_stream = torch.cuda.Stream(priority=-1)
        self._spin = spin_function()

    def start(self) -> None:
        self._profiler = profile(use_device="cuda", use_kineto=True, use_cpu=False)
        self._profiler.__enter__()

    def mark(self) -> None:
        with torch.cuda.stream(self._marker_stream):
            self._spin(1)

    def stop(self) -> tuple[list[Record], set[int]]:
        """Stops tracing, and returns the device's records and the launches seen on the host."""
        self._profiler.__exit__(None, None, None)
        assert self._profiler.kineto_results is not None
        records, launches = [], set()
        for event in self._profiler.kineto_results.events():
            launch, name = event.correlation_id(), event.name()
            if event.device_type() != DeviceType.CUDA:
                if "Launch" in name and "Kernel" in name:
                    launches.add(launch)
            elif not event.is_user_annotation():
                start, stream = event.start_ns(), event.device_resource_id()
                records.append(Record(launch, name, stream, start, start + event.duration_ns()))
        return records, launches
