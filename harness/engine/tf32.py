"""Torch's switches for running fp32 matrix work in TF32."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def allow_tf32(allowed: bool | None) -> None:
    """Allows or forbids TF32. None leaves the switches as torch and the task's code set them."""
    if allowed is not None:
        torch.backends.cuda.matmul.allow_tf32 = allowed
        torch.backends.cudnn.allow_tf32 = allowed


def matmul_uses_tf32() -> bool:
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:
        # Torch refuses to read the old switch once a task has set the new one.
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def convolution_uses_tf32() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


@contextlib.contextmanager
def allowing_tf32(allowed: bool | None) -> Iterator[None]:
    """Applies `allow_tf32` within the block, and then restores the switches.

    Torch's old switches are put back before its new ones, since the old ones set those too.
    """
    backends: Any = torch.backends
    owners = []
    if hasattr(backends, "fp32_precision"):
        cudnn = backends.cudnn
        owners = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    new = [(owner, owner.fp32_precision) for owner in owners]
    matmul, convolution = "highest", True
    with contextlib.suppress(RuntimeError):  # a new one was set, and the old one is as it began
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        convolution = backends.cudnn.allow_tf32
    try:
        allow_tf32(allowed)
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = convolution
        for owner, precision in new:
            owner.fp32_precision = precision
