"""Why a graph, or a part of one, cannot be rewritten."""

import contextlib
import enum
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from harness.system.errors import explain

# With this variable set, a fault in the harness's own reading of a graph ends the job.
DEBUG = "HARNESS_DEBUG"
# How torch refuses a call. Any other error in code that the harness wrote is the harness's fault.
REFUSALS = (RuntimeError, ValueError, AssertionError)


class Mismatch(Exception):
    """The graph is not of the form that is looked for. The message says how."""


class Unserved(Mismatch):
    """This option does not exist for this pattern, though another may."""


class Cause(enum.Enum):
    """What keeps a graph's steps from being run again."""

    SPARSE = "it uses sparse tensors"
    LIBRARY_GRADIENT = "it takes the gradient of a library call"
    FOREIGN_TENSOR = "it makes a tensor outside torch's operators"
    OWN_KERNEL = "it launches a kernel of its own"
    HIDDEN_WRITE = "an operator writes into its arguments and returns nothing"
    COLLECTIVE = "it sends data to other devices"
    NOT_RECORDED = "it could not be recorded"


@dataclass(frozen=True)
class Obstacle:
    cause: Cause
    detail: str = ""  # the line, or the error

    def __str__(self) -> str:
        return f"{self.cause.value} ({self.detail})" if self.detail else self.cause.value


@contextlib.contextmanager
def contained(faults: list[str] | None, doing: str) -> Iterator[None]:
    """Keeps a fault of the harness's from ending a run: prints it, and adds it to `faults`.

    Without a list for them, faults are raised.
    """
    try:
        yield
    except Exception as error:
        if faults is None or os.environ.get(DEBUG):
            raise
        traceback.print_exc()
        faults.append(f"the harness failed while {doing} ({explain(error, 200)})")
