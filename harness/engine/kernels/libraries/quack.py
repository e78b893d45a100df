"""QuACK: row operators in the CuTe DSL, which spread a wide row over a cluster of SMs."""

import importlib
from typing import Any

from torch import Tensor

from harness.engine.kernels.libraries import Kernel, Library


def _quack() -> Any:
    return importlib.import_module("quack")


def _softmax(x: Tensor, dim: int) -> Any:
    return _quack().softmax(x.reshape(-1, x.shape[-1]).contiguous())


def _cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Any:
    return _quack().cross_entropy(logits.contiguous(), targets, reduction=reduction)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Any:
    return _quack().rmsnorm(x.contiguous(), weight, eps=eps)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
    rows = x.contiguous()
    return _quack().rmsnorm(rows, weight, residual=residual.contiguous(), eps=eps, prenorm=True)


LIBRARY = Library(
    package="quack-kernels",
    module="quack",
    capabilities=range(9, 13),
    kernels={
        "softmax": Kernel(_softmax, lambda x, dim: dim == -1),
        "cross_entropy": Kernel(_cross_entropy),
        "rms_norm": Kernel(_rms_norm),
        "add_rms_norm": Kernel(_add_rms_norm),
    },
)
