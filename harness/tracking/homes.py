"""The index that leads from a run's id to the home that it was logged in."""

import contextlib
import os
from pathlib import Path

from harness.system.files import write_atomically
from harness.system.folders import cache_folder


def remember_home(run_id: str, home: Path) -> None:
    with contextlib.suppress(OSError):  # the index is a convenience, and the run is safe
        write_atomically(cache_folder() / "homes" / run_id, str(home), durable=False)


def homes_with(prefix: str) -> list[Path]:
    """Returns the homes in which this user has logged a run whose id starts so."""
    entries = sorted((cache_folder() / "homes").glob(f"{prefix}*"))
    homes = dict.fromkeys(
        Path(os.fsdecode(entry.read_bytes()).replace("\0", "")) for entry in entries
    )
    return [home for home in homes if home.is_absolute() and os.path.isdir(home)]  # noqa: PTH112
