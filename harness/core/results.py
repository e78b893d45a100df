"""Each implementation's result over all the trials of a Measurement."""

import math
import statistics
from dataclasses import dataclass

from harness.core.kernels import Counters, Resources
from harness.core.measurement import Fault, Kernel, Measurement, Outcome, Timing
from harness.core.statistics import median_noise

CANDIDATE = "candidate"
GRAPHED = "rewritten.graph"  # another incumbent, as a CUDA graph
BAD_STATUSES = ("wrong", "unchecked", "failed", "timeout")
SURE_TO_LOSE = "sure to lose"  # begins the reason of an implementation that was skipped as such
# A kernel without any product reads up to 0.01%.
_TENSOR, _LEAST_TENSOR_PCT = "tensor cores", 0.05


@dataclass(frozen=True)
class Result:
    name: str
    outcomes: tuple[Outcome, ...]  # one for each trial
    counters: tuple[Counters, ...] = ()

    @property
    def _worst(self) -> Outcome:
        """The first outcome that is not ok, or else the first.

        An implementation counts only if it was right in every trial.
        """
        return next((each for each in self.outcomes if each.status != "ok"), self.outcomes[0])

    @property
    def status(self) -> str:
        return self._worst.status

    @property
    def reason(self) -> str | None:
        return self._worst.reason

    @property
    def fault(self) -> Fault | None:
        return self._worst.fault

    @property
    def fragile(self) -> tuple[str, ...]:
        return next((each.fragile for each in self.outcomes if each.fragile), ())

    @property
    def incumbent(self) -> str:
        return self.name.partition(".")[0]

    @property
    def backend(self) -> str:
        return self.name.partition(".")[2]

    @property
    def timings(self) -> list[Timing]:
        return [each.timing for each in self.outcomes if each.timing and self.status == "ok"]

    @property
    def time_us(self) -> float | None:
        return _median_us([timing.time_us for timing in self.timings])

    @property
    def busy_us(self) -> float | None:
        return _median_us([statistics.median(t.busy_us) for t in self.timings if t.busy_us])

    @property
    def noise(self) -> float | None:
        """The median's noise: over trials where there are several, else over the one's samples."""
        timings = self.timings
        if len(timings) == 1:
            return median_noise(timings[0].samples_us)
        return median_noise([timing.time_us for timing in timings])

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.timings[0].kernels if self.timings else ()

    @property
    def resources(self) -> tuple[Resources, ...]:
        return self.outcomes[0].resources if self.timings else ()

    @property
    def tensor_cores(self) -> bool | None:
        """Whether any of its kernels uses them, or None if that is not known."""
        if shares := [e.busy_pct[_TENSOR] for e in self.counters if _TENSOR in e.busy_pct]:
            return max(shares) >= _LEAST_TENSOR_PCT
        whole_us = sum(each.time_us for each in self.resources)
        unknown_us = sum(each.time_us for each in self.resources if each.tensor_cores is None)
        if any(each.tensor_cores for each in self.resources):
            return True
        return False if 10 * unknown_us < whole_us else None

    @property
    def own_pct(self) -> float | None:
        """The share of its kernels' time in those that torch did not launch."""
        own_us = sum(each.time_us for each in self.resources if each.is_own)
        if whole_us := sum(each.time_us for each in self.resources):
            return 100 * (own_us / whole_us)  # divided first, so that all of it is exactly 100
        return 0.0 if self.kernels and all(e.name.startswith("Mem") for e in self.kernels) else None

    @property
    def gap_us(self) -> float | None:
        """The time within a call during which no kernel ran."""
        if self.time_us is None or self.busy_us is None:
            return None
        return round(max(0.0, self.time_us - self.busy_us), 6)

    @property
    def error(self) -> float | None:
        return max((each.error for each in self.outcomes if each.error is not None), default=None)


def _median_us(times: list[float]) -> float | None:
    """Returns the median, rounded far below any timer's resolution.

    So 2058.1595 is not logged as …4999999.
    """
    return round(statistics.median(times), 6) if times else None


def results_of(measurement: Measurement) -> list[Result]:
    outcomes: dict[str, list[Outcome]] = {}
    for trial in measurement.trials:
        for outcome in trial.outcomes:
            outcomes.setdefault(outcome.name, []).append(outcome)
    return [
        Result(name, tuple(each), measurement.counters.get(name, ()))
        for name, each in outcomes.items()
    ]


def by_incumbent(results: list[Result]) -> dict[str, Result]:
    """Returns the result that stands for each incumbent.

    That is its fastest backend, or else one that went wrong.
    """
    return {
        incumbent: min(
            (each for each in results if each.incumbent == incumbent),
            key=lambda each: (each.time_us or math.inf, each.status == "skipped"),
        )
        for incumbent in dict.fromkeys(each.incumbent for each in results)
    }
