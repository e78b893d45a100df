"""Measures a folder's specs in one sweep.

A spec is a task file that also defines `standard`, the same task written by hand in plain torch.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.launching import Line, swept

STANDARD = "standard"


def runs_of_specs(folder: Path, incumbent: str, words: Sequence[str]) -> dict[str, Line]:
    """Returns each chosen spec's run by its name.

    The words are `[SPEC ...] [OVERRIDE ...]`. With no SPEC, the whole folder is chosen.
    """
    paths = {path.stem: path for path in sorted(folder.glob("*.py"))}
    names = [word for word in words if "=" not in word] or list(paths)
    if unknown := set(names) - set(paths):
        sys.exit(f"unknown spec {min(unknown)}. Choose from: {', '.join(paths)}")
    points = [
        ["task=file", f"task.path={path}", f"incumbent.extra.{STANDARD}={path}:standard"]
        for path in map(paths.__getitem__, names)
    ]
    runs = swept(points, f"incumbent={incumbent}", *(word for word in words if "=" in word))
    return dict(zip(names, runs, strict=True))
