"""Reads the hardware's counters for a run's candidate, its best incumbent and eager."""

import dataclasses
import subprocess

from harness.core.codec import to_line
from harness.core.jobs import CountCall
from harness.core.measurement import Measurement
from harness.core.request import OF_TORCH
from harness.core.results import CANDIDATE, GRAPHED, Result, results_of
from harness.core.spec import Spec
from harness.runner.environments import Environment
from harness.runner.nsight import MOST_LAUNCHES, NoCounters, Profiled, counters_in, find_ncu
from harness.runner.supervision import kernel_caches, variables_of_kernel
from harness.system.observer import Observer


class Counting:
    """Starts its processes at once, so that they import torch while the run is timed."""

    def __init__(self, environment: Environment, spec: Spec, architecture: str) -> None:
        self._environment, self._spec = environment, spec
        self._waiting: list[Profiled] = []
        self._obstacle = ""
        asked = spec.request.incumbent
        others = set(asked.names) - {"eager"} or asked.extra
        try:
            if not architecture.startswith("sm_"):
                raise NoCounters("they need an NVIDIA GPU")
            command, variables = environment.counted_command()
            for _ in filter(None, [spec.candidate, "eager" in asked.names, others]):
                self._waiting.append(Profiled(find_ncu(variables), command, variables))
        except (NoCounters, OSError) as error:
            self._obstacle = str(error)

    def added_to(
        self, measurement: Measurement, observer: Observer
    ) -> tuple[Measurement, dict[str, str | bytes]]:
        """Returns the Measurement with its counters, or with why it has none, and the reports."""
        if self._obstacle:
            said = f"There are no counters: {self._obstacle}."
            return dataclasses.replace(measurement, warnings=(said,)), {}
        counters, warnings, files = {}, [], dict[str, str | bytes]()
        for result, profiled in zip(_chosen(measurement), self._waiting, strict=False):
            observer.step(f"reading the counters ({result.name})")
            try:
                report, table = self._report(profiled, result, measurement)
                files |= {f"counters/{result.name}.ncu-rep": report}
                counters[result.name] = counters_in(table)
            except (NoCounters, subprocess.SubprocessError) as error:
                warnings.append(f"{result.name} has no counters: {str(error).rstrip('.')}.")
        return dataclasses.replace(measurement, counters=counters, warnings=tuple(warnings)), files

    def close(self) -> None:
        for each in self._waiting:
            each.close()

    def _report(
        self, profiled: Profiled, result: Result, measurement: Measurement
    ) -> tuple[bytes, str]:
        if (launches := sum(kernel.launches for kernel in result.kernels)) > MOST_LAUNCHES:
            raise NoCounters(
                f"it has {launches:.0f} kernels, and up to {MOST_LAUNCHES} are counted"
            )
        environment, spec, name = self._environment, self._spec, result.name
        is_torchs = result.incumbent in OF_TORCH and name not in spec.request.incumbent.extra
        with environment.compile_caches(spec.request, measurement.platform) as caches:
            own = (
                caches
                if is_torchs
                else variables_of_kernel(environment, spec, name, kernel_caches(caches))
            )
            given = to_line(environment.surroundings(own)) + to_line(CountCall(spec, name))
            return profiled.report(given, spec.request.timeout_s)


def _chosen(measurement: Measurement) -> list[Result]:
    timed = {e.name: e for e in results_of(measurement) if e.time_us and e.name != GRAPHED}
    incumbents = [name for name in timed if name != CANDIDATE]
    best = min(incumbents, key=lambda name: timed[name].time_us or 0, default="")
    return [timed[name] for name in dict.fromkeys([CANDIDATE, best, "eager"]) if name in timed]
