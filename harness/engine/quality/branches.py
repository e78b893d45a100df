"""Finds a branch on a value's sign that is never taken, because the inputs have one sign."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.engine.internals import TorchDispatchMode, tree_map_only
from harness.engine.tensors import Inputs, data_in

_AT_ZERO = (
    *("relu", "abs", "sign", "sgn", "leaky_relu", "elu", "celu", "_prelu_kernel"),
    "rrelu_with_noise",
)
# These branch at zero if that is among their other arguments.
_AT_AN_ARGUMENT = (
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "threshold", "maximum", "minimum"),
    *("gt", "ge", "lt", "le"),
)


def hidden_branch(reference: Callable[..., Any], inputs: Callable[[], Inputs]) -> str | None:
    if not any(map(_has_one_sign, data_in(inputs()))):
        return None
    as_given = _branches(reference, inputs())
    if all(is_split for _, is_split in as_given):
        return None
    mixed = _branches(reference, tree_map_only(Tensor, _with_both_signs, inputs()))
    for (name, is_split), (same_name, would_be) in zip(as_given, mixed, strict=False):
        if name == same_name and would_be and not is_split:
            return f"its {name.strip('_')} sees values of one sign only, as the inputs have"
    return None


def _has_one_sign(tensor: Tensor) -> bool:
    is_plain = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 1
    return is_plain and not _is_split(tensor)


def _is_split(tensor: Tensor) -> bool:
    return bool((tensor < 0).any() and (tensor > 0).any())


def _with_both_signs(tensor: Tensor) -> Tensor:
    return (
        torch.where(torch.rand_like(tensor) < 0.5, tensor, -tensor)
        if _has_one_sign(tensor)
        else tensor
    )


def _branches(reference: Callable[..., Any], inputs: Inputs) -> list[tuple[str, bool]]:
    """Returns each operator that branches at zero, and whether it met both signs."""
    branches = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
            has_zero = name in _AT_AN_ARGUMENT and any(map(_is_zero, (*args[1:], *kwargs.values())))
            if (has_zero or name in _AT_ZERO) and args[0].is_floating_point():
                branches.append((name, _is_split(args[0])))
            return func(*args, **kwargs)

    with torch.compiler.set_stance("force_eager"), Watching():  # type: ignore[no-untyped-call]
        reference(*inputs)
    return branches


def _is_zero(value: Any) -> bool:
    return not value.any() if isinstance(value, Tensor) else value == 0
