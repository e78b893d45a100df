"""Writes the files that a command was asked for, and never over a user's own work."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path

from harness.system.errors import BadInput
from harness.system.files import absolute, write_atomically
from harness.system.folders import cache_folder


def write_output(path: Path, text: str, warn: Callable[[str], None]) -> None:
    """Writes the file. One that is there, and is not as we last wrote it, is moved aside."""
    data = text.encode(errors="backslashreplace")
    try:
        if path.is_file() and not _is_as_written(path) and path.read_bytes() not in (b"", data):
            names = (path.with_name(f"{path.name}.{n}.bak") for n in itertools.count(1))
            path.rename(kept := next(each for each in names if not each.exists()))
            warn(f"{path} may hold work of yours, so it is kept as {kept.name}.")
        write_atomically(path, data)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}.") from error
    with contextlib.suppress(OSError):  # without the note, it is kept the next time
        write_atomically(_note_of(path), hashlib.sha256(data).digest(), durable=False)


def _is_as_written(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return _note_of(path).read_bytes() == hashlib.sha256(path.read_bytes()).digest()
    return False


def _note_of(path: Path) -> Path:
    return cache_folder() / "written" / hashlib.sha256(bytes(absolute(path))).hexdigest()[:32]
