"""The process-wide settings under which a trial runs."""

import contextlib
from collections.abc import Iterator

import torch

from harness.core.request import Request
from harness.engine.internals import inductor_options
from harness.engine.tf32 import allowing_tf32


@contextlib.contextmanager
def applied(request: Request, device: torch.device) -> Iterator[None]:
    """Applies the request's settings to torch, then restores them and the random generators."""
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        allowing_tf32(request.task.allow_tf32),
        inductor_options(request.env.inductor),
    ):
        yield
