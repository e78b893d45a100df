"""Shares a run's compiles out among its worker and its helpers, through a folder of locks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from harness.core.events import Need
from harness.engine.timing.turns import Turns
from harness.system.locks import file_lock, try_acquire


class Claims:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def take(self, name: str) -> bool:
        """Claims an implementation, and says whether nobody had."""
        try:
            (self._folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    @contextlib.contextmanager
    def helping_with(self, name: str) -> Iterator[bool]:
        """Yields whether this helper is to compile it. The lock goes with a helper that dies."""
        if not try_acquire(lock := file_lock(self._folder / f"{name}.lock")):
            yield False
            return
        try:
            yield self.take(name)
        finally:
            lock.release()

    def wait_for(self, name: str, turns: Turns) -> None:
        """Waits until no helper is compiling it, and keeps them from starting."""
        if not self.take(name):
            with turns.needing(Need.NOTHING), file_lock(self._folder / f"{name}.lock"):
                pass
