"""Lets processes wait for a lock in the order in which they came."""

import contextlib
import time
import uuid
from collections.abc import Callable
from pathlib import Path

_POLL_S = 0.01
# A waiter that has not touched its ticket for this long has died or been suspended.
_SILENT_S = 3.0


def wait_in_turn(queue: Path, attempt: Callable[[], bool], waiting: Callable[[], None]) -> None:
    """Calls `attempt` until it succeeds, once all that came earlier have been served.

    `waiting` is called meanwhile. Where the folder cannot be written, there is no order.
    """
    ticket = queue / f"{time.time_ns():020}-{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        queue.mkdir()
        queue.chmod(0o1777)
    try:
        while True:
            with contextlib.suppress(OSError):
                ticket.touch()
            earlier = (each for each in queue.glob("*") if each.name < ticket.name)
            if not any(map(_is_waiting, earlier)) and attempt():
                return
            waiting()
            time.sleep(_POLL_S)
    finally:
        with contextlib.suppress(OSError):
            ticket.unlink()


def has_waiters(queue: Path) -> bool:
    return any(map(_is_waiting, queue.glob("*")))


def _is_waiting(ticket: Path) -> bool:
    with contextlib.suppress(OSError):  # it has been served, or is another user's
        if abs(time.time() - ticket.stat().st_mtime) < _SILENT_S:
            return True
        ticket.unlink()
    return False
