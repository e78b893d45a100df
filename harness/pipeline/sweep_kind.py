"""What sets one kind of sweep apart from another. Each kind is defined beside its own job."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.core.run import Run
from harness.tracking.records import Records
from harness.tracking.sweeps import SweepLog


@dataclass(frozen=True)
class Ending:
    """A sweep whose points have ended, or that is being stopped."""

    parent: Run  # with its final status and sums
    runs: list[Run]
    is_cut_short: bool  # a stop must be quick, so nothing slow is done then
    records: Records
    sweep_log: SweepLog


Closed = tuple[Run, dict[str, str]]  # the parent, and the texts of its further artifacts


def _as_it_is(ending: Ending) -> Closed:
    return ending.parent, {}


@dataclass(frozen=True)
class SweepKind:
    # Says whether a stored parent is of this kind, so that `resume` closes it in the same way.
    recognises: Callable[[Run], bool]
    close: Callable[[Ending], Closed] = _as_it_is
    why_no_resume: str = ""  # ends the sentence "sweep ID ...". Empty if it can be resumed
    can_replay: bool = True


PLAIN = SweepKind(recognises=lambda parent: parent.is_sweep)
