"""Makes all runs on this machine take turns on a device, whoever starts them."""

import contextlib
import hashlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.device import DeviceInfo
from harness.system.errors import BadInput
from harness.system.locks import file_lock, try_acquire
from harness.system.observer import Observer
from harness.system.queueing import has_waiters, wait_in_turn

if TYPE_CHECKING:
    from harness.runner.environments import Environment

# Not TMPDIR, which differs from user to user.
_USUAL_FOLDER = "/tmp"
_REMINDER_S = 1.0
_held_here: set[Path] = set()  # by any thread of this process


@contextlib.contextmanager
def holding_device(device: DeviceInfo, observer: Observer) -> Iterator[list["Environment"]]:
    """Holds the device's lock, which the system releases if this process dies.

    Waiters are served in order. Add each environment that is used to the list that it yields. A
    worker holds its memory for a moment after its job, and the next run would take it for a
    neighbour.
    """
    path, said_at = _path_of(device), -math.inf

    def wait() -> None:
        nonlocal said_at
        if time.monotonic() - said_at > _REMINDER_S:
            said_at = time.monotonic()
            whom = "another point" if path in _held_here else "another run"
            observer.step(f"waiting for {whom} on {device.name}")

    try:
        lock = file_lock(path)
        wait_in_turn(path.with_suffix(".queue"), lambda: try_acquire(lock), wait)
    except OSError as error:
        raise BadInput(
            f"cannot open {path}: {error.strerror}. Set HARNESS_LOCKS to a shared folder."
        ) from error
    _held_here.add(path)
    try:
        used: list[Environment] = []
        yield used
        for environment in used:
            environment.settle()
    finally:
        _held_here.discard(path)
        lock.release()


def is_wanted(device: DeviceInfo) -> bool:
    """Says whether any run is waiting for the device's lock."""
    return has_waiters(_path_of(device).with_suffix(".queue"))


def _path_of(device: DeviceInfo) -> Path:
    name = hashlib.sha256(device.identity.encode()).hexdigest()[:24]
    # Release 0.1 left read-only files named *.lock, which filelock cannot open.
    return Path(os.environ.get("HARNESS_LOCKS") or _USUAL_FOLDER, f"headroom-harness-{name}.flock")
