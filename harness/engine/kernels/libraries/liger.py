"""Liger Kernel: norms, activations and losses in Triton."""

import importlib
from typing import Any

from torch import Tensor

from harness.engine.graph.patterns._operation import OperationKernel
from harness.engine.kernels.libraries import Library

_WIDEST_ROW = 65536  # a row is one block


def _apply(name: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(LIBRARY.submodule), name).apply(*arguments)


def _is_one_block(x: Tensor, *_: Any) -> bool:
    return x.shape[-1] <= _WIDEST_ROW


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Any:
    # Gemma's mode computes in fp32. False keeps the backward pass from overwriting its input.
    return _apply("LigerRMSNormFunction", x, weight, eps, 0.0, "gemma", False)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
    return _apply("LigerFusedAddRMSNormFunction", x, residual, weight, eps, 0.0, "gemma", False)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    return _apply("LigerLayerNormFunction", x, weight, bias, eps)


def _softmax(x: Tensor, dim: int) -> Any:
    return _apply("LigerSoftmaxFunction", x)


def _swiglu(gate: Tensor, up: Tensor) -> Any:
    return _apply("LigerSiLUMulFunction", gate, up)


def _geglu(gate: Tensor, up: Tensor, approximate: str) -> Any:
    return _apply("LigerGELUMulFunction", gate, up)


def _cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Any:
    options = None, -100, 0.0, 0.0, reduction
    return _apply("LigerCrossEntropyFunction", logits.detach(), targets, *options)[0]


def _linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, reduction: str) -> Any:
    name, options = "LigerFusedLinearCrossEntropyFunction", (None, None, -100, 0.0, 0.0, reduction)
    return _apply(name, x.detach(), weight.detach(), targets, *options)[0]


LIBRARY = Library(
    package="liger-kernel",
    module="liger_kernel",
    submodule="liger_kernel.ops",
    capabilities=range(8, 13),
    kernels={
        "rms_norm": OperationKernel(_rms_norm, _is_one_block),
        "add_rms_norm": OperationKernel(_add_rms_norm, _is_one_block),
        "layer_norm": OperationKernel(
            _layer_norm, lambda x, w, b, eps: b is not None and _is_one_block(x)
        ),
        "softmax": OperationKernel(_softmax, lambda x, dim: dim == -1 and _is_one_block(x)),
        "swiglu": OperationKernel(_swiglu, _is_one_block),
        "geglu": OperationKernel(_geglu, lambda x, up, form: form == "tanh" and _is_one_block(x)),
        # These make their gradients in the forward pass, which a gradient's time leaves out.
        "cross_entropy": OperationKernel(_cross_entropy, has_gradient=False),
        "linear_cross_entropy": OperationKernel(_linear_cross_entropy, has_gradient=False),
    },
)
