"""Gives the caller results of its own from a CUDA graph, whose next replay overwrites them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.engine.internals import storage_id


def with_own_results(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that copies a compiled graph's results, and its inputs' gradients."""

    def call(*inputs: Any) -> Any:
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        given = set(map(storage_id, tensors))
        trained = (
            [each for each in tensors if each.requires_grad] if torch.is_grad_enabled() else []
        )
        if trained:
            own = _OwnGradients.apply(*trained)  # type: ignore[no-untyped-call]
            passed = dict(zip(map(id, trained), own, strict=True))
            inputs = tuple(passed.get(id(each), each) for each in inputs)
        return [
            each.clone() if isinstance(each, Tensor) and storage_id(each) not in given else each
            for each in compiled(*inputs)
        ]

    return call


class _OwnGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        return tuple(each if each is None else each.clone() for each in given)
