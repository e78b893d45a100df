"""The two folders that the harness writes to, and the index that leads from an id to a home."""

import contextlib
import os
from pathlib import Path

from harness.system.files import write_atomically


def home_folder() -> Path:
    return Path(os.environ.get("HARNESS_HOME") or ".harness").expanduser().absolute()


def cache_folder() -> Path:
    # Not through platformdirs: the drop-in scripts run where nothing but torch is installed.
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headroom-harness")
    named = os.environ.get("HARNESS_CACHE") or usual
    return Path(named).expanduser().absolute()


def remember_home(run_id: str, home: Path) -> None:
    with contextlib.suppress(OSError):  # the index is a convenience, and the run is safe
        write_atomically(cache_folder() / "homes" / run_id, str(home), durable=False)


def homes_with(prefix: str) -> list[Path]:
    """The homes in which this user has logged a run whose id starts so."""
    entries = sorted((cache_folder() / "homes").glob(f"{prefix}*"))
    homes = dict.fromkeys(
        Path(os.fsdecode(entry.read_bytes()).replace("\0", "")) for entry in entries
    )
    return [home for home in homes if home.is_absolute() and os.path.isdir(home)]  # noqa: PTH112
