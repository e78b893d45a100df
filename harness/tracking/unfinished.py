"""Marks the runs that a store may hold as RUNNING, and whether their process still lives.

A claim is a locked file. One that is no longer locked was left by a process that was killed.
"""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import IO


class RunLock:
    def __init__(self, path: Path, file: IO[str]) -> None:
        self.journal_id = path.name
        self._path, self._file = path, file

    @property
    def store(self) -> str:
        """The one that its run was on the way to."""
        self._file.seek(0)
        return self._file.read()

    def note(self, store: str) -> None:
        self._file.truncate(0)
        self._file.write(store)
        self._file.flush()

    def release(self, done: bool) -> None:
        """One that is not done is left for the next command."""
        with contextlib.suppress(OSError):
            if done:
                self._path.unlink()
        with contextlib.suppress(OSError):
            self._file.close()


def claim(home: Path, journal_id: str, wait: bool = False) -> RunLock | None:
    """None if a living process has it, unless that is waited for."""
    path = home / "unfinished" / journal_id
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        file = path.open("a+", encoding="utf-8", errors="replace")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            file.close()
            return None
        if os.fstat(file.fileno()).st_nlink:  # else its last holder has just finished with it
            return RunLock(path, file)
        file.close()


def claimed_ids(home: Path) -> list[str]:
    return sorted(path.name for path in (home / "unfinished").glob("*") if path.name.isalnum())
