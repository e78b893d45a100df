"""Marks the runs that a store may hold as RUNNING, and whether their process still lives.

`unfinished/ID` names the store that the run was on its way to. While its process lives,
`unfinished/ID.lock` is locked, so a mark without a lock was left by a process that was killed.
"""

import contextlib
from pathlib import Path

from harness.system.locks import file_lock, try_acquire


class RunLock:
    def __init__(self, home: Path, journal_id: str) -> None:
        self._mark = home / "unfinished" / journal_id
        self._lock = file_lock(self._mark.with_suffix(".lock"))

    def acquire(self, wait: bool = False) -> bool:
        """Takes the lock. Returns False if a living process has it, unless that is waited for."""
        if wait:
            self._lock.acquire()
            return True
        return try_acquire(self._lock)

    @property
    def store(self) -> str:
        return self._mark.read_text(encoding="utf-8", errors="replace")

    def mark(self, store: str) -> None:
        self._mark.write_text(store, encoding="utf-8")

    def release(self, done: bool) -> None:
        """Releases the lock, and removes the mark of a run that is done.

        The mark of a run that is not done is left for the next command.
        """
        with contextlib.suppress(OSError):
            if done or not self._mark.exists():
                self._mark.unlink(missing_ok=True)
                Path(self._lock.lock_file).unlink()
        self._lock.release()


def unfinished_ids(home: Path) -> list[str]:
    return sorted(path.name for path in (home / "unfinished").glob("*") if path.name.isalnum())
