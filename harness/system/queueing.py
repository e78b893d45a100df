"""Lets processes wait for a lock in the order in which they came."""

import contextlib
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

_POLL_S = 0.01


@contextlib.contextmanager
def at_the_front(queue: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Waits until all that came earlier have left or died. `waiting` is called while it does.

    It only orders the waiters. The lock that they wait for must be taken inside.
    """
    with contextlib.suppress(FileExistsError):
        queue.mkdir(parents=True)
        queue.chmod(0o1777)
    name = f"{time.monotonic_ns():020}-{uuid.uuid4().hex}"
    ticket, hidden = queue / name, queue / f".{name}"
    with hidden.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fchmod(file.fileno(), 0o644)
            hidden.rename(ticket)  # only now, or another would take it for a dead one's
            while any(_is_held(each) for each in queue.glob("[0-9]*") if each.name < name):
                waiting()
                time.sleep(_POLL_S)
            yield
        finally:
            ticket.unlink(missing_ok=True)


def _is_held(ticket: Path) -> bool:
    try:
        with ticket.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        ticket.unlink()
    except BlockingIOError:
        return True
    except OSError:  # it has left, or it died and was another user's
        pass
    return False
