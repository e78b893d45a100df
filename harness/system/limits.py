"""Limits, all far above real use. docs/reference.md states them."""

from pathlib import Path

from harness.system.errors import BadInput

MOST_POINTS = 10_000
MOST_FILE_BYTES = 16 * 2**20
MOST_LIBRARY_BYTES = 64 * 2**20
MOST_ARCHIVE_BYTES = 4 * 2**30
MOST_TRACE_BYTES = 4 * 2**30
MOST_TRACE_ROWS = 500
# Of what one worker prints, in characters: the start is shown, and the end is kept.
MOST_SHOWN_OUTPUT = 1_000_000
MOST_KEPT_OUTPUT = 100_000


def require_few_points(count: int) -> None:
    if count > MOST_POINTS:
        raise BadInput(f"this sweep has more than {MOST_POINTS:,} points. Split it.")


def require_small(path: Path) -> None:
    """Raises BadInput for a file that is too large, a pipe or a device.

    One that does not exist passes, since reading it says more.
    """
    most = MOST_LIBRARY_BYTES if path.suffix == ".so" else MOST_FILE_BYTES
    try:
        is_special, size = not (path.is_file() or path.is_dir()), path.stat().st_size
    except OSError:
        return
    if is_special:
        raise BadInput(f"{path} is a pipe or a device, and not a file.")
    if size > most and path.is_file():
        raise BadInput(f"{path} is larger than {most // 2**20} MiB, the limit for such a file.")
