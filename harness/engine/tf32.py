"""Torch's switches for running fp32 matrix work in TF32."""

import torch


def allow_tf32(allowed: bool | None) -> None:
    """None leaves the switches as torch and the task's own code set them."""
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
