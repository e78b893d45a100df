"""Picks the command, and turns errors into one or two lines and an exit status."""

import atexit
import contextlib
import gc
import importlib
import io
import keyword
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.cli.arguments import COMMANDS, Parser
from harness.system.errors import BadInput, Failure
from harness.system.secrets import without_secrets
from harness.system.text import harmless

_INTERRUPTED = 128 + signal.SIGINT


def main(
    argv: Sequence[str] | None = None, command: Callable[[list[str]], int] | None = None
) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    atexit.register(gc.freeze)  # the last collection over MLflow's modules would take a second
    if sys.stderr is None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    if sys.stdout is None:
        print("error: standard output is closed, so no result could be shown.", file=sys.stderr)
        return 2
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a terminal without µ
    try:
        with _interrupting_on_termination():
            return (command or run_command)(words)
    except (BadInput, Failure, OSError) as error:
        if isinstance(error, BrokenPipeError):
            # Whoever was reading has seen enough. Python would complain again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        print(f"error: {harmless(without_secrets(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt as stop:
        print(f"interrupted. {stop}" if str(stop) else "interrupted", file=sys.stderr)
        return _INTERRUPTED


def run_command(words: list[str], into: str | None = None) -> int:
    """Runs one command, and returns its exit status.

    `into` is a run that `mlflow run` has opened for this command.
    """
    for word in words:
        if any("\ud800" <= character <= "\udfff" for character in word):
            raise BadInput(f"{word!a} is not UTF-8 text.")
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    name = words[0] if words and words[0] in (*COMMANDS, "mlproject") else ""
    module = f"{name}_" if keyword.iskeyword(name) else name or "measure"
    command = importlib.import_module(f"harness.cli.{module}")
    parser = Parser(name)
    command.add_arguments(parser)
    parser.set_defaults(into=into)
    try:
        arguments = parser.parse_intermixed_args(words[bool(name) :])
    except SystemExit:  # after --help
        return 0
    try:
        return int(command.run(arguments))
    except KeyboardInterrupt as stop:
        if getattr(arguments, "json", False) and name != "leaderboard":
            from harness.report.console import print_json

            print_json(getattr(stop, "runs", ()))  # of a sweep, as far as it came
        raise


@contextlib.contextmanager
def _interrupting_on_termination() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that a sweep which a scheduler ends still closes its parent."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
