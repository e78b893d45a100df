"""Starts this checkout's harness for every driver, always through its command line.

`harness` runs a command in the driver's own process. `start` and `timed` give it a new process, for
a benchmark that times, kills or crowds whole commands.
"""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import ROOT
from harness.cli.main import main

Line = dict[str, Any]  # one line that `--json` prints


def printed_by(*words: str, may_fail: bool = False) -> str:
    """Runs a command in this process, which imports torch and MLflow once. Returns its output."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(list(words))
    if status and not may_fail:
        sys.exit(f"harness {' '.join(words)} exited with {status}\n{printed.getvalue()}")
    return printed.getvalue()


def harness(*words: str, may_fail: bool = False) -> list[Line]:
    """Runs a command in this process with `--json`, and returns its lines."""
    return lines_in(printed_by(*words, "--json", may_fail=may_fail))


def swept(points: Iterable[Sequence[str]], *overrides: str) -> list[Line]:
    """Measures points, each a list of overrides, as one sweep in this process. Some may fail."""
    with tempfile.TemporaryDirectory() as conf:
        Path(conf, "sweep").mkdir()
        listed = json.dumps({"points": list(map(shlex.join, points))})
        Path(conf, "sweep/benchmark.yaml").write_text(listed)
        return harness("--config-dir", conf, "sweep=benchmark", *overrides, may_fail=True)


def has_times(run: Line, *names: str) -> bool:
    """Says whether these implementations all have a time, and prints why any has none."""
    tags, lacking = run["tags"], [e for e in names if f"{e}.time_us" not in run["metrics"]]
    for name in lacking:
        cause = tags.get(f"{name}.reason") or tags.get("error", "it was not tried")
        print(f"{run['params'].get('task')}: {name} has no time: {cause}", file=sys.stderr)
    return not lacking


def lines_in(printed: str) -> list[Line]:
    return [json.loads(line) for line in printed.splitlines()]


def environment(variables: Mapping[str, object]) -> dict[str, str]:
    """Returns the variables of a process with these too, and this checkout first on its path."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {name: str(each) for name, each in variables.items()} | {"PYTHONPATH": path}


def start_python(
    *arguments: object, variables: Mapping[str, object] | None = None, **options: Any
) -> subprocess.Popen[str]:
    """Starts Python with this checkout first on its path. By default its output is piped."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment(variables or {}),
        **{"stdout": subprocess.PIPE, "text": True} | options,
    )


def start(*words: str, **options: Any) -> subprocess.Popen[str]:
    """Starts a command in a new process. The options are those of `start_python`."""
    return start_python("-m", "harness", *words, **options)


def timed_python(*arguments: object, **options: Any) -> tuple[str, float]:
    """Runs Python to its end, and returns its output and its seconds. It must succeed."""
    started = time.monotonic()
    process = start_python(*arguments, **options)
    printed = process.communicate()[0]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return printed, time.monotonic() - started


def timed(*words: str, **options: Any) -> tuple[str, float]:
    """Runs a command in a new process, and returns its output and its seconds."""
    return timed_python("-m", "harness", *words, **options)


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, HARNESS_CACHE=empty):
        yield
