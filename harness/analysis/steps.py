"""Finds where a series of times changes its level."""

import itertools
import math
import statistics
from collections.abc import Sequence

# A cut must explain this many variances, and two more for each factor of e in the series' length.
_LEAST_GAIN = 10
_MAD_TO_DEVIATION = 1.4826
_LEAST_FOR_NOISE = 8
# A cool card makes a run up to this much faster. It takes a few such runs in a row to be a level:
# fewer at the start than within, where there are many more places for luck to strike.
_MOST_LUCK = math.log(1.08)
_LEAST_FIRST_LEVEL, _LEAST_INNER_LEVEL = 3, 7
_RETURN = 0.988  # of the old level, which a slowdown that is undone comes back to


def level_of(times: Sequence[float]) -> float:
    return statistics.median(times)


def cuts_in(times: Sequence[float], usual_noise: float, threshold: float) -> list[int]:
    """Returns the positions at which a new level begins.

    Neighbouring levels are `threshold` apart or more. A lone run between two others is taken for an
    accident, and so are a few that are a little faster than those around them. The last run may be
    a level of its own.
    """
    logs = [math.log(each) for each in times]
    noise = _noise(logs, usual_noise)
    penalty = (_LEAST_GAIN + 2 * math.log(len(logs))) * noise**2
    logs = _without_spikes(logs, math.sqrt(penalty))
    cuts = _best_cuts(logs, penalty)
    for _ in logs:
        if not (lucky := _lucky_spell(logs, cuts)):
            break
        start, end, level = lucky
        logs[start:end] = [level] * (end - start)
        cuts = _best_cuts(logs, penalty)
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


def may_be_luck(old: Sequence[float], slow: Sequence[float], newest: Sequence[float]) -> bool:
    """Says whether the newest runs look more like luck on the slow level than like a return."""
    gain = math.log(level_of(slow) / level_of(newest))
    overshoots = level_of(newest) < _RETURN * level_of(old)
    return len(newest) < _LEAST_FIRST_LEVEL and 0 < gain <= _MOST_LUCK and overshoots


def _lucky_spell(logs: list[float], cuts: list[int]) -> tuple[int, int, float] | None:
    """Returns where the shortest spell of luck starts and ends, and the level that it hides."""
    edges = list(itertools.pairwise([0, *cuts, len(logs)]))
    levels, spells = [level_of(logs[a:b]) for a, b in edges], []
    for at, (start, end) in enumerate(edges[:-1]):
        around = [levels[each] for each in (at - 1, at + 1) if each >= 0]
        is_short = end - start < (_LEAST_INNER_LEVEL if at else _LEAST_FIRST_LEVEL)
        if is_short and 0 < min(around) - levels[at] <= _MOST_LUCK:
            spells.append((start, end, min(around)))
    return min(spells, key=lambda each: each[1] - each[0], default=None)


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
