"""Finds where a series of times changes its level."""

import itertools
import math
import statistics
from collections.abc import Sequence

# A cut must explain this many variances, and two more for each factor of e in the series' length.
_LEAST_GAIN = 10
_MAD_TO_DEVIATION = 1.4826
_LEAST_FOR_NOISE = 8


def level_of(times: Sequence[float]) -> float:
    return statistics.median(times)


def cuts_in(times: Sequence[float], usual_noise: float, threshold: float) -> list[int]:
    """Returns the positions at which a new level begins.

    Neighbouring levels are `threshold` apart or more. A lone run between two others is taken for an
    accident. The last run may be a level of its own.
    """
    logs = [math.log(each) for each in times]
    noise = _noise(logs, usual_noise)
    penalty = (_LEAST_GAIN + 2 * math.log(len(logs))) * noise**2
    cuts = _best_cuts(_without_spikes(logs, math.sqrt(penalty)), penalty)
    while cuts:
        levels = [level_of(logs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(logs)])]
        sizes = [abs(after - before) for before, after in itertools.pairwise(levels)]
        if min(sizes) >= math.log1p(threshold):
            break
        del cuts[sizes.index(min(sizes))]
    return cuts


def is_back_at(
    old: Sequence[float], later: Sequence[float], usual_noise: float, threshold: float
) -> bool:
    """Says whether `later`, had it come straight after `old`, would have been no slowdown."""
    if level_of(later) < level_of(old) * (1 + threshold):
        return True
    return not cuts_in([*old, *later], usual_noise, threshold)


def _noise(logs: list[float], usual: float) -> float:
    """Estimates the noise from neighbours' differences, which a few steps hardly move."""
    if len(logs) < _LEAST_FOR_NOISE:
        return usual
    typical = statistics.median(abs(b - a) for a, b in itertools.pairwise(logs))
    return max(usual, _MAD_TO_DEVIATION * typical / math.sqrt(2))


def _without_spikes(logs: list[float], far: float) -> list[float]:
    middles = [statistics.median(logs[at - 1 : at + 2]) for at in range(1, len(logs) - 1)]
    pairs = zip(logs[1:-1], middles, strict=True)
    inner = [middle if abs(own - middle) > far / 2 else own for own, middle in pairs]
    return [*logs[:1], *inner, *logs[1:][-1:]]


def _best_cuts(logs: list[float], penalty: float) -> list[int]:
    """Returns the cuts with the least squared error plus a penalty for each, found by PELT."""
    sums = [0.0, *itertools.accumulate(logs)]
    squares = [0.0, *itertools.accumulate(each**2 for each in logs)]
    least, before, starts = [0.0], [0], [0]
    for end in range(1, len(logs) + 1):
        costs = {
            at: least[at] + squares[end] - squares[at] - (sums[end] - sums[at]) ** 2 / (end - at)
            for at in starts
        }
        before.append(min(costs, key=costs.__getitem__))
        least.append(costs[before[-1]] + penalty)
        starts = [*(at for at in starts if costs[at] <= least[-1]), end]
    cuts = [before[-1]]
    while cuts[0]:
        cuts.insert(0, before[cuts[0]])
    return cuts[1:]
