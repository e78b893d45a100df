"""Turns the words after a driver's name into a command for each spec, and fills compile caches.

A spec is a task file that also defines `standard`, the same task written by hand in plain torch.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.launching import harness, start

STANDARD = "standard"


def prepared_commands(folder: Path, incumbent: str, words: Sequence[str]) -> dict[str, list[str]]:
    """Returns each chosen spec's overrides by its name, after compiling them all if asked to.

    The words are `[SPEC ...] [OVERRIDE ...] [--jobs N]`. With no SPEC, the whole folder is chosen.
    """
    parser = argparse.ArgumentParser(usage="[SPEC ...] [OVERRIDE ...] [--jobs N]")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=0)
    given = parser.parse_intermixed_args(words)
    paths = {path.stem: path for path in sorted(folder.glob("*.py"))}
    names = [word for word in given.words if "=" not in word]
    if unknown := set(names) - set(paths):
        parser.error(f"unknown spec {min(unknown)}. Choose from: {', '.join(paths)}")
    if given.jobs < 0:
        parser.error("--jobs must not be negative")
    commands = {
        name: [
            "task=file",
            f"task.path={paths[name]}",
            f"incumbent={incumbent}",
            f"incumbent.extra.{STANDARD}={paths[name]}:standard",
            *(word for word in given.words if "=" in word),
        ]
        for name in names or paths
    }
    if given.jobs:
        fill_compile_caches(commands, given.jobs)
    return commands


def fill_compile_caches(commands: dict[str, list[str]], jobs: int) -> None:
    """Runs the commands side by side, without taking turns on the device, and drops their runs."""

    def run_apart(name: str) -> None:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            own = {"HARNESS_LOCKS": folder, "HARNESS_HOME": folder, "MLFLOW_TRACKING_URI": ""}
            words = *commands[name], "timer.max_s=0.001"
            process = start(*words, variables=own, stderr=subprocess.STDOUT)
            printed = process.communicate()[0]
        ended = f"failed ({printed.strip()[-300:]})" if process.returncode else "ended"
        seconds = time.monotonic() - started
        print(f"Compiling {name} {ended} after {seconds:.0f} s.", file=sys.stderr, flush=True)

    # Ceilings are cached too, so any that are missing must be measured while the device is idle.
    harness("roofline")
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run_apart, commands))
