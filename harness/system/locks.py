"""Locks between processes. The system releases one whose holder dies.

The drop-in scripts get whichever filelock came with torch, so only its oldest features are used.
"""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def file_lock(path: Path) -> BaseFileLock:
    """Returns a lock that is not yet acquired.

    Any user who can reach the file can take it, whatever our umask.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path, mode=0o666, thread_local=False)


def try_acquire(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return False
    return True
