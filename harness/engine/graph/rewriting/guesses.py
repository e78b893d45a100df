"""Finds a whole task's library call by its answer, where its graph does not show one.

That is so for a row operator, which needs no pattern since a compiler fuses it, and for attention
that is specified tile by tile.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.engine.internals import tree_leaves
from harness.engine.tensors import Inputs, tensors_in

# Each guess has a name, and a function of the task's tensors.
Guesses = Iterator[tuple[str, Callable[..., Tensor]]]


def guessed_call(
    inputs: Inputs, shape: tuple[int, ...], dtype: torch.dtype, accepts: Callable[[Any], bool]
) -> tuple[str, Callable[..., Any]] | None:
    """The first guess that gives the reference's answer."""
    tensors = tensors_in(inputs)
    outlines = [torch.empty_like(each, device="meta") for each in tensors]
    numbers = [each for each in tree_leaves(inputs) if type(each) is float]
    for name, function in (*_attentions(tensors, numbers), *_row_operators(tensors, numbers)):
        call = functools.partial(_apply, function, dtype)
        try:
            # On meta tensors first: a result of the wrong shape can be enormous.
            if function(*outlines).shape == shape and accepts(call(*inputs)):
                return name, call
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue
    return None


def attention_name(heads_first: bool, mask: str, scale: float | None) -> str:
    order = "heads first" if heads_first else "positions first"
    return f"scaled_dot_product_attention({order}, {mask}{f', scale={scale:g}' if scale else ''})"


def _apply(function: Callable[..., Tensor], dtype: torch.dtype, *inputs: Any) -> Tensor:
    return function(*tensors_in(inputs)).to(dtype)


def _attentions(tensors: list[Tensor], numbers: list[float]) -> Guesses:
    if len(tensors) not in (3, 4) or any(each.dim() not in (3, 4) for each in tensors[:3]):
        return
    masks = ["mask", "inverted mask"] if len(tensors) == 4 else ["no mask", "causal"]
    for heads_first, mask, scale in itertools.product((True, False), masks, (None, *numbers, 1.0)):
        name = attention_name(heads_first, mask, scale)
        yield name, functools.partial(_attention, heads_first, mask, scale)


def _attention(heads_first: bool, mask: str, scale: float | None, *tensors: Tensor) -> Tensor:
    def arranged(x: Tensor) -> Tensor:
        return x if heads_first else x.transpose(-3, -2)

    # The fast backends take only four dimensions.
    q, k, v = (arranged(each if each.dim() == 4 else each[None]) for each in tensors[:3])
    given = None if len(tensors) == 3 else ~tensors[3] if mask == "inverted mask" else tensors[3]
    options = {"is_causal": mask == "causal", "enable_gqa": q.shape[1] != k.shape[1]}
    result = arranged(F.scaled_dot_product_attention(q, k, v, given, scale=scale, **options))
    return result if tensors[0].dim() == 4 else result[0]


def _row_operators(tensors: list[Tensor], numbers: list[float]) -> Guesses:
    if len(tensors) == 1:
        for dim in range(-1, -1 - tensors[0].dim(), -1):
            yield f"softmax(x, {dim})", functools.partial(torch.softmax, dim=dim)
            yield f"log_softmax(x, {dim})", functools.partial(torch.log_softmax, dim=dim)
    if len(tensors) == 2 and _are_classes(tensors[1], tensors[0]):
        for how in ("none", "mean"):
            yield f"cross_entropy({how})", functools.partial(F.cross_entropy, reduction=how)
    # Weights of the input's own shape would make a single row of it, which takes seconds.
    if any(each.dim() >= tensors[0].dim() for each in tensors[1:]):
        return
    for norm, eps in itertools.product((F.rms_norm, F.layer_norm), (*numbers, 1e-6, 1e-5)):
        if 1 <= len(tensors) <= (2 if norm is F.rms_norm else 3):
            yield f"{norm.__name__}(eps={eps:g})", functools.partial(_norm, norm, eps)


def _are_classes(targets: Tensor, logits: Tensor) -> bool:
    """One that is out of range would fault the GPU."""
    fits = targets.dtype == torch.int64 and logits.dim() == 2 and targets.shape == logits.shape[:1]
    return fits and bool(((targets >= 0) & (targets < logits.shape[1])).all())


def _norm(norm: Any, eps: float, x: Tensor, *weights: Tensor) -> Any:
    return norm(x, weights[0].shape if weights else x.shape[-1:], *weights, eps=eps)
