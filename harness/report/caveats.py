"""The caveats of several runs, for a page that sums those runs up."""

from collections.abc import Mapping

from harness.core.run import Run
from harness.core.verdict import CAVEAT_MEANINGS

_ON_A_SUMMARY = (
    *("cpu", "shared_gpu", "throttled", "wrong_floor", "avoidable_work", "incumbent_failed"),
    "upper_bound",
)
_MOST_NAMES = 8


def caveat_lines(runs: Mapping[str, Run]) -> list[str]:
    """Returns a sentence for each caveat, with the names of its runs unless all have it."""
    lines = []
    for caveat in _ON_A_SUMMARY:
        if names := [name for name, run in runs.items() if caveat in run.caveats]:
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            where = (
                "" if len(names) == len(runs) else f"In {', '.join(names[:_MOST_NAMES])}{more}: "
            )
            lines.append(where + CAVEAT_MEANINGS[caveat])
    return lines
