"""What one candidate shares with the next: the incumbents' times and the task's flaws."""

import dataclasses
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.core.ceilings import Ceilings
from harness.core.codec import to_json
from harness.core.device import Platform
from harness.core.measurement import DeviceState, Trial
from harness.core.request import Candidate, Gate, Request
from harness.core.spec import Spec

_MOST_KEPT = 256
# Incumbents are timed again after the first of these, or after the second if the card has changed.
LONGEST_S, _SHORTEST_S = 600.0, 30.0
_CLOCK_CHANGE = 1.03


@dataclass
class Baseline:
    """One task's incumbents at one shape, on one device."""

    trials: list[Trial] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    flaws: dict[str, str] | None = None  # None until they have been looked for
    measured_at: float | None = None  # by the wall's clock, which runs on while a machine sleeps

    @property
    def age_s(self) -> float:
        return abs(time.time() - (self.measured_at or 0))

    @property
    def is_usable(self) -> bool:
        is_timed = any(each.timing for trial in self.trials for each in trial.outcomes)
        return is_timed and self.age_s < LONGEST_S

    def has_drifted_from(self, later: Sequence[Trial]) -> bool:
        """Says whether the card had other clocks or other neighbours during a later trial."""
        then, now = _states(self.trials), _states(later)
        if not (then and now) or self.age_s < _SHORTEST_S:
            return False
        if any(each.shared for each in then) != any(each.shared for each in now):
            return True
        pairs = zip(_top_clocks(then), _top_clocks(now), strict=True)
        return any(max(pair) > _CLOCK_CHANGE * min(pair) for pair in pairs)


class Standing:
    """Keeps the baselines that were used last."""

    def __init__(self) -> None:
        self._kept: dict[str, Baseline] = {}

    def baseline_of(self, spec: Spec, platform: Platform, ceilings: Ceilings) -> Baseline:
        alone = without_candidate(spec.request)
        task = dataclasses.replace(spec, request=alone, candidate=None, gate_time=None, warnings=())
        text = to_json([task, platform, ceilings.calibration])
        key = hashlib.sha256(text.encode()).hexdigest()
        self._kept[key] = baseline = self._kept.pop(key, None) or Baseline()
        for old in list(self._kept)[:-_MOST_KEPT]:
            self._kept.pop(old, None)
        return baseline


def without_candidate(request: Request) -> Request:
    """Returns what a request asks of the incumbents, without the settings for its candidate."""
    check = dataclasses.replace(request.check, hard=False)
    return dataclasses.replace(
        request, candidate=Candidate(), gate=Gate(), check=check, counters=False
    )


def _states(trials: Sequence[Trial]) -> list[DeviceState]:
    timings = (each.timing for trial in trials for each in trial.outcomes if each.timing)
    return [state for timing in timings for state in timing.states]


def _top_clocks(states: list[DeviceState]) -> tuple[int, int]:
    return max(each.sm_mhz or 0 for each in states), max(each.memory_mhz or 0 for each in states)
