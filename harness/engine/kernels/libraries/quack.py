"""QuACK: row operators in the CuTe DSL, which spread a wide row over a cluster of SMs."""

import importlib
from typing import Any

from torch import Tensor

from harness.engine.graph.patterns._operation import OperationKernel
from harness.engine.kernels.libraries import Library

_WIDEST_HEAD = 512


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


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Any:
    return importlib.import_module("quack.rotary").apply_rotary_emb(x, cos, sin, is_interleaved)


def _fits_rotary(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> bool:
    return x.shape[-1] <= _WIDEST_HEAD and x.shape[-1] % 8 == 0 and cos.dtype == sin.dtype


LIBRARY = Library(
    package="quack-kernels",
    module="quack",
    capabilities=range(8, 13),
    kernels={
        "softmax": OperationKernel(_softmax, lambda x, dim: dim == -1),
        "cross_entropy": OperationKernel(_cross_entropy),
        "rms_norm": OperationKernel(_rms_norm),
        "add_rms_norm": OperationKernel(_add_rms_norm),
        "rotary": OperationKernel(_rotary, _fits_rotary),
    },
)
