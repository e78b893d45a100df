"""Ends what a worker has started, even a program that left its process group or its parent."""

import contextlib
import ctypes
import os
import signal
from collections import defaultdict
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this process adopt its orphaned descendants, so that they can still be found."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    children = defaultdict(list)
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(entry.name))
    pending = children.pop(os.getpid(), [])
    while pending:
        pid = pending.pop()
        pending += children.pop(pid, [])
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def reap(wait: bool) -> None:
    """Collects the children that have ended. With `wait`, returns only when none is left."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if not wait:
                    return
                kill_descendants()  # one may have been started as the others were killed
                os.waitpid(-1, 0)
