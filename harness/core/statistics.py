"""How well a time is known: from its samples, and from one process to the next."""

import math
import statistics
from collections.abc import Sequence

Z_95 = 1.96
THRESHOLD_PCT = 2.0  # the least change in a time that counts, unless another is asked for

# How far one process's time lies from another's, which no sample within a process shows: one
# standard deviation, as a share of the time and in microseconds. See docs/method.md.
_CPU_NOISE = 0.25, 20.0
_GPU_NOISE = {"trace": (0.004, 0.1), "events": (0.006, 0.5)}
# A bare timer also reads the host's launch time, and a clock that its own loop has lowered.
_BARE_GPU_NOISE = 0.02, 3.0


def process_noise(device_kind: str, timer: str | None, time_us: float) -> float:
    """Returns one standard deviation between processes, over the time."""
    gpu = _GPU_NOISE.get(timer or "", _BARE_GPU_NOISE)
    share, us = _CPU_NOISE if device_kind == "cpu" else gpu
    return math.hypot(share, us / time_us)


def median_noise(samples: Sequence[float]) -> float | None:
    """Returns half the width of the median's interval, over the median. None for one sample."""
    if len(samples) < 2:
        return None
    low, high = median_interval(samples)
    return (high - low) / 2 / statistics.median(samples)


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Returns the ends of the median's 95% interval.

    They are two order statistics, so it assumes no distribution. With fewer than nine samples it
    is their whole range.
    """
    ordered = sorted(samples)
    outside = max(0, math.floor((len(ordered) - Z_95 * math.sqrt(len(ordered))) / 2))
    return ordered[outside], ordered[-1 - outside]
