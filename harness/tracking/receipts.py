"""Remembers which runs a store was given, so that one which it has since erased stays erased."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path


class Receipts:
    def __init__(self, home: Path, store: str) -> None:
        """Opens the receipts for one store. `store` differs for a new store at an old address."""
        name = hashlib.sha256(store.encode(errors="replace")).hexdigest()[:16]
        self._path = home / "uploaded" / name

    def ids(self) -> set[str]:
        return set(self._path.read_text(errors="replace").split()) if self._path.exists() else set()

    def add(self, journal_ids: Iterable[str]) -> None:
        with contextlib.suppress(OSError):  # without them a run is at worst uploaded again
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a") as file:
                file.write("".join(f"\n{each}" for each in journal_ids))
