"""Waits on file descriptors."""

import select
from collections.abc import Iterable


def readable(fds: Iterable[int], wait_s: float) -> list[int]:
    """Waits for descriptors that have data or have ended, and returns them.

    Unlike select(), it takes numbers above 1,023.
    """
    watched = select.poll()
    for fd in fds:
        watched.register(fd, select.POLLIN)
    return [fd for fd, _ in watched.poll(1e3 * wait_s)]
