"""The errors that users see without a traceback, and help in wording them."""

import difflib
import signal
from collections.abc import Iterable

from harness.system.secrets import without_secrets
from harness.system.text import shortened

_MOST_LISTED = 25


class BadInput(ValueError):
    """The request cannot be carried out as given. The message names the cause and the fix."""


class NoFloor(BadInput):
    """The task is sound, but of a kind whose floor cannot be derived."""


class Failure(RuntimeError):
    """The request was sound, but something that it depends on did not work."""


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """Returns an error for a name that is not among `known`, with the nearest if any is near."""
    names = sorted(set(known))
    nearest = [each for each in names if each.endswith(f".{name}")]
    nearest = nearest or difflib.get_close_matches(name.lower(), names, n=1)
    listed = ", ".join(names[:_MOST_LISTED]) + (", …" if len(names) > _MOST_LISTED else ".")
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {listed}"
    return BadInput(f"unknown {kind} {name!r}. {hint}")


def explain(error: BaseException, limit: int = 2000) -> str:
    """Returns an exception as `Type: message`, short enough for a tag."""
    message = without_secrets(str(error).strip())
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return shortened(text, limit)


def death(who: str, exit_status: int) -> str:
    """Says how a process ended. A negative status is a signal."""
    if exit_status >= 0:
        return f"{who} exited with status {exit_status}"
    hint = ", probably for lack of memory" if exit_status == -signal.SIGKILL else ""
    return f"{who} was killed by signal {-exit_status} ({signal.strsignal(-exit_status)}){hint}"
