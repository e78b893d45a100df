"""Numbers as people read them. A figure that does not exist is an empty string."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.core.run import Run

_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def digits(value: float | None, significant: int = 4) -> str:
    if not value:
        return ""
    decimals = max(0, significant - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}" if 1e-4 <= value < 1e12 else f"{value:.{significant - 1}e}"


def times(ratio: float | None) -> str:
    """Writes a ratio, such as 1.75×, for people.

    It is rounded down, so that a headroom never reads as if it were in the tier above its own.
    """
    if not ratio:
        return ""
    decimals = _decimals_of(ratio)
    return f"{math.floor(round(ratio * 10**decimals, 6)) / 10**decimals:,.{decimals}f}×"


def interval(low: float, high: float) -> str:
    """Writes the 95% interval of a ratio."""
    return f"95% interval {low:.{_decimals_of(low)}f} to {high:.{_decimals_of(high)}f}"


def _decimals_of(ratio: float) -> int:
    if 0 < ratio < 0.1:
        return 1 - math.floor(math.log10(ratio))
    return 2 if ratio < 10 else 1


def percent(pct: float) -> str:
    """Writes a percentage as a whole number, unless that would make some read as none or all."""
    if 0 < pct < 1:
        return f"{digits(pct, 1)}%"
    return f"{math.floor(pct * 10) / 10:.1f}%" if 99.5 <= pct < 100 else f"{pct:.0f}%"


def prefixed(value: float, unit: str) -> str:
    power = max(0, min(len(_PREFIXES) - 1, math.floor(math.log10(value) / 3)))
    return f"{digits(value / 1000**power, 3)} {_PREFIXES[power]}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_id(run: "Run") -> str:
    return shown_id(run)[:8]


def shown_id(run: "Run") -> str:
    """Returns the id that people see. A ranking's page has its ids before any store does."""
    return run.journal_id if run.is_ranking or "region" in run.params else run.run_id


def headroom_of(run: "Run") -> str:
    """Returns its headroom, with a word on which way it may be off."""
    is_upper = bool({"incumbent_failed", "upper_bound"} & set(run.caveats))
    is_lower = "avoidable_work" in run.caveats
    word = {(True, False): "at most ", (False, True): "at least ", (True, True): "roughly "}
    return f"{word.get((is_upper, is_lower), '') if run.headroom else ''}{times(run.headroom)}"
