"""Tells a compile cache that is damaged from code that is broken, and replaces the cache."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness.core.measurement import Trial
from harness.system.observer import Observer

Attempt = Callable[[dict[str, str], Observer], tuple[Trial, dict[str, str]]]
# How compilers and loaders fail on a file that is empty, cut short or overwritten.
_SIGNS = re.compile(
    r"JSONDecodeError|UnpicklingError|UnicodeDecodeError|EOFError|invalid ELF|file too short|"
    r"kernel image is invalid|null bytes|Bus error|torch\._inductor\.runtime\.compile_tasks"
)


def despite_damage(
    attempt: Attempt, caches: dict[str, str], observer: Observer
) -> tuple[Trial, dict[str, str]]:
    """Makes a trial and, after a suspect failure, tries again on empty caches.

    If that helps, the old ones are removed.
    """
    used = [folder for folder in caches.values() if any(Path(folder).glob("*"))]
    first = attempt(caches, observer)
    failures = _failures(first[0])
    # Not a folder that the user has chosen.
    ours = [folder for folder in used if Path(folder).parent.parent.name == "compiled"]
    if not any(_SIGNS.search(why) or folder in why for why in failures for folder in ours):
        return first
    with tempfile.TemporaryDirectory(
        "-cold", dir=Path(ours[0]).parents[1], ignore_cleanup_errors=True
    ) as empty:
        second = attempt({name: str(Path(empty, name)) for name in caches}, observer)
    if len(_failures(second[0])) >= len(failures):
        return first
    observer.warn("a compile cache was damaged, and will be rebuilt.")
    for folder in ours:
        shutil.rmtree(folder, ignore_errors=True)
    return second


def _failures(trial: Trial) -> list[str]:
    return [each.reason or "" for each in trial.outcomes if each.status == "failed"]
