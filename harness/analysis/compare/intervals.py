"""The ratio of two times, with a 95% interval that covers the noise between processes."""

import math
import statistics
from dataclasses import dataclass

from harness.core.measurement import Measurement, Timing
from harness.core.results import Result
from harness.core.statistics import Z_95, median_interval, process_noise

# The usual noise between processes weighs as much as this many trials of the runs themselves.
_PRIOR_TRIALS = 10
# A run's trials follow each other closely, so they share a drift that repeats cannot average out.
# This is its size, as a share of the noise between processes.
_DRIFT = 0.4
# One standard deviation between two cards of one model.
_CARD_NOISE = 0.015
# A kernel reads up to this much longer as a candidate. See docs/benchmarks.md.
_JUDGED_US = 0.5


@dataclass(frozen=True)
class Ratio:
    """The new time over the old."""

    value: float
    low: float
    high: float

    def change(self, threshold: float) -> str:
        """A change is beyond doubt and at least `threshold`. The same rules such a change out."""
        limit = 1 + threshold
        if self.low > 1 and self.value >= limit:
            return "slower"
        if self.high < 1 and self.value <= 1 / limit:
            return "faster"
        return "same" if 1 / limit < self.low and self.high < limit else "unclear"


def ratio_of(old: Result, new: Result, then: Measurement, now: Measurement) -> Ratio:
    # Importing it takes a third of a second, and the drop-in scripts do without it.
    from scipy.special import stdtrit

    assert old.time_us
    assert new.time_us
    sides = [[math.log(timing.time_us) for timing in each.timings] for each in (old, new)]
    usual = max(
        _in_logs(process_noise(measurement.platform.device.kind, measurement.timer, time_us))
        for measurement, time_us in ((then, old.time_us), (now, new.time_us))
    )
    between, freedom = _between_processes(sides, usual)
    variance = sum(between * _of_median(len(logs)) + (_DRIFT * usual) ** 2 for logs in sides)
    variance += _within_processes(old) + _within_processes(new)
    if then.platform.device.identity != now.platform.device.identity:
        variance += 2 * _CARD_NOISE**2
    spread = math.exp(float(stdtrit(freedom, 0.975)) * math.sqrt(variance))
    value = new.time_us / old.time_us
    return Ratio(value, value / spread, value * spread)


def speedup_of(
    candidate: Result, incumbent: Result, its: Measurement, theirs: Measurement
) -> Ratio:
    assert candidate.time_us
    ratio = ratio_of(candidate, incumbent, its, theirs)
    return Ratio(ratio.value, ratio.low, ratio.high * (1 + _JUDGED_US / candidate.time_us))


def _in_logs(share: float) -> float:
    """Returns the standard deviation of a time's log, given the time's own as a share of it.

    The two agree while the share is small. But a call of a microsecond can have a noise of twenty,
    which taken for a log's would be a factor of e^20. This is the log-normal's relation.
    """
    return math.sqrt(math.log1p(share**2))


def _between_processes(sides: list[list[float]], usual: float) -> tuple[float, int]:
    """The variance and its degrees of freedom. Trials that scatter unusually are believed."""
    freedom = sum(len(logs) - 1 for logs in sides)
    squares = sum(len(logs) * statistics.pvariance(logs) for logs in sides)
    if squares > freedom * usual**2:
        return squares / freedom, freedom
    return (squares + _PRIOR_TRIALS * usual**2) / (freedom + _PRIOR_TRIALS), freedom + _PRIOR_TRIALS


def _of_median(trials: int) -> float:
    """A median's variance over one trial's. Of three or more it is up to π/2 times a mean's."""
    return (1 if trials < 3 else math.pi / 2) / trials


def _within_processes(result: Result) -> float:
    """Returns the variance that the scatter of its samples gives the log of its time."""
    errors = [_reach(timing) / Z_95 for timing in result.timings]
    return sum(error**2 for error in errors) / len(errors) ** 2


def _reach(timing: Timing) -> float:
    """Returns the log of the factor between the median and the farther end of its interval.

    A busy moment only lengthens samples, so half the width would fall short of that end. The best
    of several samples is not moved by the slow ones, and is given its distance from their median.
    """
    samples = timing.samples_us
    ends = [statistics.median(samples)] if timing.best_of else median_interval(samples)
    return max(abs(math.log(end / timing.time_us)) for end in ends if end)
