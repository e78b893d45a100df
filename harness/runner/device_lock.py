"""Makes all runs on this machine take turns on a device, whoever starts them."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from harness.core.device import DeviceInfo
from harness.runner.environments import Environment
from harness.system.errors import BadInput
from harness.system.locks import file_lock, try_acquire
from harness.system.observer import Observer

# Not TMPDIR, which differs from user to user.
_USUAL_FOLDER = "/tmp"


@contextlib.contextmanager
def holding_device(device: DeviceInfo, observer: Observer) -> Iterator[list[Environment]]:
    """Holds the device's lock, which the system releases if this process dies.

    Add each environment that is used to the list that it yields. A worker holds its memory for a
    moment after its job, and the next run would take it for a neighbour.
    """
    name = hashlib.sha256(device.identity.encode()).hexdigest()[:24]
    # Release 0.1 left read-only files named *.lock, which filelock cannot open.
    path = Path(os.environ.get("HARNESS_LOCKS") or _USUAL_FOLDER, f"headroom-harness-{name}.flock")
    try:
        lock = file_lock(path)
        if not try_acquire(lock):
            observer.step(f"waiting for another run on {device.name}")
            lock.acquire()
    except OSError as error:
        raise BadInput(
            f"cannot open {path}: {error.strerror}. Set HARNESS_LOCKS to a shared folder."
        ) from error
    try:
        used: list[Environment] = []
        yield used
        for environment in used:
            environment.settle()
    finally:
        lock.release()
