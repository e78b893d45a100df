"""The journal: each run with its artifacts, on disk before MLflow hears of it.

A run is a folder named by its journal id, which holds `run.json` and `artifacts/`.
"""

import errno
import json
import math
import re
import shutil
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.codec import decode, encode, to_json
from harness.core.run import Run
from harness.core.spec import FORMAT_VERSION, NewerFormat, require_known_format
from harness.system.errors import BadInput, Failure
from harness.system.files import write_atomically
from harness.system.secrets import without_tokens

# Present in a run that came from someone else's journal.
_IMPORTED = "imported"
_KEY = re.compile(r"[\w/.\- :]{1,250}")


@dataclass(frozen=True)
class Entry:
    run: Run  # its run_id is the journal's
    files: dict[str, bytes] = field(default_factory=dict)


class Unsaved(Failure):
    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run


def new_id() -> str:
    return uuid.uuid4().hex


def dump_run(run: Run) -> str:
    return without_tokens(to_json({"format_version": FORMAT_VERSION, **encode(run)}))


def storable(data: bytes) -> bytes:
    """Returns the data without tokens, since an error's message can bring one into any artifact."""
    return without_tokens(data.decode("latin-1")).encode("latin-1")


def parse_run(data: bytes) -> Run:
    stored = json.loads(data)
    require_known_format(stored["format_version"])
    run = decode(Run, stored)
    if not _is_loggable(run):
        raise ValueError("it holds what no run does")
    return run


def _is_loggable(run: Run) -> bool:
    texts = [run.name, run.experiment, *run.params.values(), *run.tags.values()]
    return (
        all(isinstance(text, str) for text in texts)
        and all(_KEY.fullmatch(key) for key in [*run.params, *run.metrics, *run.tags])
        and all(math.isfinite(value) for value in run.metrics.values())
        and all(
            isinstance(ms, int) and 0 <= ms < 2**47 for ms in (run.started_ms, run.ended_ms or 0)
        )
        and all(re.fullmatch(r"[0-9a-f]{32}", each) for each in run.ids)
    )


class Journal:
    def __init__(self, home: Path) -> None:
        self._root = home / "journal"

    def prepare(self) -> None:
        """Creates the journal's folder, and raises BadInput if it cannot be written to.

        So that is known before a measurement, and not after it.
        """
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._root).close()
        except OSError as error:
            raise BadInput(
                f"cannot write to {self._root}: {error.strerror}. Set HARNESS_HOME to a folder."
            ) from error

    def add(self, entry: Entry, imported: bool = False) -> None:
        """Writes a run, which appears whole or not at all.

        Raises FileExistsError if its id is taken.
        """
        draft = self._root / f".{new_id()}"
        try:
            (draft / "artifacts").mkdir(parents=True)
            for name, data in entry.files.items():
                write_atomically(draft / "artifacts" / name, storable(data), name.endswith(".json"))
            if imported:
                (draft / _IMPORTED).touch()
            write_atomically(draft / "run.json", dump_run(entry.run))
            draft.rename(self._root / entry.run.run_id)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                raise FileExistsError(entry.run.run_id) from error
            raise self._unsaved(entry.run, error) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def take(self, entry: Entry) -> bool:
        """Adds someone else's run, and says whether it was new. It replaces a damaged copy."""
        run = entry.run
        try:
            known = self.run(run.run_id)
        except NewerFormat:
            raise
        except BadInput:
            self.discard(run.run_id)
            self.add(entry, imported=True)
            return True
        # A sweep may have been exported while under way, and again when it had ended.
        if (run.ended_ms or 0) > (known.ended_ms or 0) and not self.is_own(run.run_id):
            self.update(run, entry.files)
        return False

    def update(self, run: Run, files: dict[str, bytes] | None = None) -> None:
        try:
            for name, data in (files or {}).items():
                write_atomically(self.artifacts(run.run_id) / name, storable(data), durable=False)
            write_atomically(self._root / run.run_id / "run.json", dump_run(run))
        except OSError as error:
            raise self._unsaved(run, error) from error

    def discard(self, journal_id: str) -> None:
        shutil.rmtree(self._root / journal_id, ignore_errors=True)

    def _unsaved(self, run: Run, error: OSError) -> "Unsaved":
        said = f"cannot save the run in {self._root}: {error.strerror}. Earlier runs are unharmed."
        return Unsaved(said, run)

    def ids(self, prefix: str = "") -> list[str]:
        paths = self._root.glob(f"{prefix or '[!.]'}*/run.json")
        return sorted(path.parent.name for path in paths)

    def is_taken(self, journal_id: str) -> bool:
        """Says whether a run has that id, even one that is damaged."""
        return (self._root / journal_id).exists()

    def has(self, journal_id: str) -> bool:
        return journal_id.isalnum() and (self._root / journal_id / "run.json").exists()

    def is_own(self, journal_id: str) -> bool:
        return self.has(journal_id) and not (self._root / journal_id / _IMPORTED).exists()

    def run(self, journal_id: str) -> Run:
        path = self._root / journal_id / "run.json"
        try:
            return parse_run(path.read_bytes())
        except NewerFormat as error:
            raise NewerFormat(f"{path}: {error}") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise BadInput(f"{path} is damaged.") from error

    def artifacts(self, journal_id: str) -> Path:
        return self._root / journal_id / "artifacts"
