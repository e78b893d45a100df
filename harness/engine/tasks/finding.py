"""Finds the tasks in a folder."""

from collections.abc import Iterator
from pathlib import Path

from harness.engine.tasks.loaders import loader_of, loaders
from harness.system.errors import BadInput
from harness.system.files import read_text

_LARGEST_FILE_BYTES = 2**22


def entry_in(folder: Path) -> Path | None:
    """Returns the task's file, if the folder is one task's own."""
    entries = (folder / name for each in loaders() for name in getattr(each, "ENTRIES", ()))
    return next((entry for entry in entries if entry.is_file()), None)


def tasks_in(path: Path) -> Iterator[Path]:
    """Yields task files and tasks' own folders. Names that begin with _ or a dot are skipped."""
    if not path.is_dir() or entry_in(path):
        yield path
        return
    for child in sorted(path.iterdir(), key=_naturally):
        if child.name.startswith(("_", ".")) or (child / "pyvenv.cfg").exists():
            continue
        if child.is_dir():
            if not path.resolve().is_relative_to(child.resolve()):  # a link back up
                yield from tasks_in(child)
        elif _is_task_file(child):
            yield child


def _is_task_file(path: Path) -> bool:
    if not path.name.lower().endswith(tuple(each.SUFFIX for each in loaders())):
        return False
    try:
        small = path.stat().st_size < _LARGEST_FILE_BYTES
        return small and loader_of(path.name, read_text(path)) is not None
    except (BadInput, OSError):
        return True  # it may be one, and loading it says what is wrong


def _naturally(path: Path) -> tuple[int, str]:
    """Returns a sort key by which 2_a comes before 10_b."""
    digits = path.name[: len(path.name) - len(path.name.lstrip("0123456789"))]
    return int(digits or 0), path.name
