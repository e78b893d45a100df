"""Makes all runs on this machine take turns on a device, whoever starts them."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from harness.core.device import DeviceInfo
from harness.runner.environments import Environment
from harness.system.errors import BadInput
from harness.system.observer import Observer

# Not TMPDIR, which differs from user to user.
_USUAL_FOLDER = "/tmp"
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


@contextlib.contextmanager
def holding_device(device: DeviceInfo, observer: Observer) -> Iterator[list[Environment]]:
    """The system releases it if this process dies.

    Add to the list each environment that is used. A worker holds its memory for a moment after its
    job, and the next run would take it for a neighbour.
    """
    name = hashlib.sha256(device.identity.encode()).hexdigest()[:24]
    path = Path(os.environ.get("HARNESS_LOCKS") or _USUAL_FOLDER, f"headroom-harness-{name}.lock")
    while True:
        fd = _opened(path)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                observer.step(f"waiting for another run on {device.name}")
                fcntl.flock(fd, fcntl.LOCK_EX)
            # A cleaner of old files may have removed it meanwhile.
            if os.fstat(fd).st_nlink:
                used: list[Environment] = []
                yield used
                for environment in used:
                    environment.settle()
                return
        finally:
            os.close(fd)


def _opened(path: Path) -> int:
    """Reading is enough for a lock. In a shared folder, Linux refuses O_CREAT on others' files."""
    try:
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, _FLAGS)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            fd = os.open(path, _FLAGS | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return os.open(path, _FLAGS)
        os.fchmod(fd, 0o444)  # whatever this user's umask
    except OSError as error:
        raise BadInput(
            f"cannot open {path}: {error.strerror}. Set HARNESS_LOCKS to a shared folder."
        ) from error
    return fd
