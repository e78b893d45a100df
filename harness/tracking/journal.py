"""The journal: each run with its artifacts, on disk before MLflow hears of it.

A run is a folder named by its journal id, which holds `run.json` and `artifacts/`.
"""

import json
import shutil
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from harness.model.codec import decode, encode, to_json
from harness.model.errors import BadInput
from harness.model.files import replacing, write_atomically
from harness.model.run import Run
from harness.model.spec import FORMAT_VERSION, require_known_format

# Present in a run that came from someone else's journal.
_IMPORTED = "imported"


@dataclass(frozen=True)
class Entry:
    run: Run  # its run_id is the journal's
    files: dict[str, bytes] = field(default_factory=dict)


def new_id() -> str:
    return uuid.uuid4().hex


def dump_run(run: Run) -> str:
    return to_json({"format_version": FORMAT_VERSION, **encode(run)})


def parse_run(data: bytes) -> Run:
    stored = json.loads(data)
    require_known_format(stored["format_version"])
    return decode(Run, stored)


class Journal:
    def __init__(self, home: Path) -> None:
        self._root = home / "journal"

    def prepare(self) -> None:
        """Finds out before a measurement, not after it, that it could not be kept."""
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._root).close()
        except OSError as error:
            raise BadInput(
                f"cannot write to {self._root}: {error.strerror}. Set HARNESS_HOME to a folder."
            ) from error

    def add(self, entry: Entry, imported: bool = False) -> None:
        """The run appears whole or not at all."""
        self.prepare()
        draft = self._root / f".{new_id()}"
        try:
            (draft / "artifacts").mkdir(parents=True)
            for name, data in entry.files.items():
                (draft / "artifacts" / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / "artifacts" / name).write_bytes(data)
            if imported:
                (draft / _IMPORTED).touch()
            write_atomically(draft / "run.json", dump_run(entry.run))
            draft.rename(self._root / entry.run.run_id)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def take(self, entry: Entry) -> bool:
        """Adds someone else's run, and says whether it was new."""
        run = entry.run
        if not self.has(run.run_id):
            self.add(entry, imported=True)
            return True
        # A sweep may have been exported while under way, and again when it had ended.
        if run.ended_ms and not self.is_own(run.run_id) and not self.run(run.run_id).ended_ms:
            self.update(run, entry.files)
        return False

    def update(self, run: Run, files: dict[str, bytes] | None = None) -> None:
        for name, data in (files or {}).items():
            with replacing(self.artifacts(run.run_id) / name) as draft:
                draft.write_bytes(data)
        write_atomically(self._root / run.run_id / "run.json", dump_run(run))

    def ids(self, prefix: str = "") -> list[str]:
        paths = self._root.glob(f"{prefix or '[!.]'}*/run.json")
        return sorted(path.parent.name for path in paths)

    def has(self, journal_id: str) -> bool:
        return journal_id.isalnum() and (self._root / journal_id / "run.json").exists()

    def is_own(self, journal_id: str) -> bool:
        return self.has(journal_id) and not (self._root / journal_id / _IMPORTED).exists()

    def run(self, journal_id: str) -> Run:
        path = self._root / journal_id / "run.json"
        try:
            return parse_run(path.read_bytes())
        except BadInput:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is damaged.") from error

    def artifacts(self, journal_id: str) -> Path:
        return self._root / journal_id / "artifacts"
