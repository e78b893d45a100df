"""One way of computing a task, ready to be checked and timed."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.versions import Version
from harness.engine.kernels.recorded import Recorded, Shortfall
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, OutputForm


class NotApplicable(Exception):
    """This implementation does not exist for this task or device. That is no failure."""


@dataclass(frozen=True)
class Problem:
    """What an incumbent may look at to decide how it applies."""

    task: Task
    inputs: Inputs
    device: torch.device
    dtype: str
    recorded: Recorded
    forms: Callable[[], list[OutputForm]]  # of the right outputs
    accepts: Callable[[Any], bool]  # whether an answer is right
    is_right: Callable[[str], bool]  # whether the implementation of that name has passed its check
    built_in: bool  # such a task names its library call, if there is one
    inductor: dict[str, Any]  # the user's options


@dataclass(frozen=True)
class Implementation:
    name: str
    call: Callable[..., Any]
    # Entered around many calls at once, so that its cost is never timed.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    compiled: bool = False
    call_name: str | None = None  # what it calls, where the harness worked that out
    source: str | None = field(default=None, repr=False)  # where the harness wrote it
    shortfall: Shortfall | None = None  # None: it runs the reference's own operators
    # It is one of the harness's own attempts. If torch refuses it or it is wrong, it is skipped.
    is_attempt: bool = False
    # Its first call may build kernels, and torch's operators do not show what they read or write.
    is_opaque: bool = False
    searches: bool = False  # its first call times cuDNN's kernels, to choose among them
    # It was matched by its answer alone, which cannot show a clamp that the values never reach.
    is_guess: bool = False
    gives_gradients: bool = False  # it is the backward pass itself, and takes the outputs' too
    version: Version | None = field(default=None, repr=False)  # where it runs a plan's graph
