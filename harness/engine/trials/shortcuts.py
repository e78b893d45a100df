"""What `incumbent=quick` leaves out: all that follows a T4, and whatever is sure to lose."""

import math

from harness.core.ceilings import US_PER_S, Ceilings
from harness.core.results import SURE_TO_LOSE
from harness.core.tiers import TIER_FROM
from harness.engine.graph.products import is_wide
from harness.engine.kernels.implementation import Implementation
from harness.engine.trials.bench import Bench

# A first look at a time is rough, so it must be well inside the tier.
_CLEARLY_T4 = 0.95 * TIER_FROM["T3"]


def may_be_sure_to_lose(implementation: Implementation, bench: Bench) -> bool:
    """Says, without any time, whether `Shortcuts` could call an implementation sure to lose."""
    graph = bench.recorded.graph
    keeps_wide_products = implementation.shortfall is None and any(map(is_wide, graph.steps))
    return not implementation.source and (keeps_wide_products or graph.waits_for_data)


class Shortcuts:
    def __init__(
        self, bench: Bench, floor_us: float, ceilings: Ceilings, stops_at_t4: bool
    ) -> None:
        self._bench, self._floor_us, self._ceilings = bench, floor_us, ceilings
        self._stops_at_t4 = stops_at_t4  # it does not, if the floor may be too high
        self._best_us = math.inf

    @property
    def is_t4(self) -> bool:
        return self._stops_at_t4 and self._best_us < _CLEARLY_T4 * self._floor_us

    def look_at(self, name: str) -> None:
        self._best_us = min(self._best_us, self._bench.first_look_us(name) or math.inf)

    def why_not(self, implementation: Implementation) -> str | None:
        """Returns why to leave it out, if at all. Only a compile takes long enough for that."""
        if not implementation.compiled or math.isinf(self._best_us):
            return None
        if self.is_t4:
            return "the tier was T4 already"
        if implementation.source:
            return None
        if self._is_loop_rewritten():
            return f"{SURE_TO_LOSE}: it waits for the GPU in a loop that is now one call"
        precisions, own_us = self._own_floor()
        if implementation.shortfall is None and own_us > self._best_us:
            return (
                f"{SURE_TO_LOSE}: its {precisions} products have a floor of {own_us:,.0f} µs, "
                f"and the best time was {self._best_us:,.0f} µs already"
            )
        return None

    def _is_loop_rewritten(self) -> bool:
        """Returns whether a loop that waits for the GPU in each turn is now one call."""
        written = (each.shortfall for each in self._bench.correct.values() if each.source)
        if not any(shortfall and not shortfall.patterns for shortfall in written):
            return False
        recorded = self._bench.recorded
        return recorded.graph.waits_for_data and any(each.is_loop for each in recorded.patterns)

    def _own_floor(self) -> tuple[str, float]:
        """Returns the precisions that the reference's products are written in, and their floor."""
        peaks, steps = self._ceilings.flops_per_s, self._bench.recorded.graph.steps
        # A library's attention skips what its mask hides.
        known = [each for each in steps if each.runs_in in peaks and each.name != "attention"]
        seconds = sum(each.matrix_flops / peaks[each.runs_in] for each in known)
        return " and ".join(sorted({each.runs_in for each in known})), seconds * US_PER_S
