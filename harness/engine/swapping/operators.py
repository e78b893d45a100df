"""The operators through which a compiled graph calls a swap, and how gradients pass through one.

Inductor sees only an operator with a key. Autograd falls through it, so that a kernel's own
`autograd.Function` works within.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.engine.swapping.swaps import Swap

_SWAPS: weakref.WeakValueDictionary[str, Swap] = weakref.WeakValueDictionary()
_LIBRARY = torch.library.Library("harness", "FRAGMENT")


def forward_only(key: str, swap: Swap) -> Callable[..., Any]:
    """Returns the function for a node that takes the swap's tensors, and then its sizes."""
    _SWAPS[key] = swap

    def swapped(*inputs: Any) -> Any:
        tensors, sizes = _split(swap, inputs)
        return torch.ops.harness.swapped(key, [each.detach() for each in tensors], sizes)

    return swapped


def with_original_gradient(key: str, swap: Swap) -> Callable[..., Any]:
    """Returns such a function whose gradient is that of the nodes, which Inductor then compiles."""
    values = forward_only(key, swap)
    through: Callable[..., Tensor] = _Through.apply

    def swapped(*inputs: Any) -> Any:
        tensors, sizes = _split(swap, inputs)
        pairs = zip(values(*inputs), swap.original(sizes, *tensors), strict=True)
        return [through(*pair) if pair[1].requires_grad else pair[0] for pair in pairs]

    return swapped


def with_own_gradient(key: str, swap: Swap, keeps_tape: bool) -> Callable[..., Any]:
    """Returns such a function whose gradient is the kernel's. Without a tape, it runs again."""
    _SWAPS[key] = swap

    def swapped(*inputs: Any) -> Any:
        tensors, sizes = _split(swap, inputs)
        return _Own.apply(key, keeps_tape, sizes, *tensors)  # type: ignore[no-untyped-call]

    return swapped


def _split(swap: Swap, inputs: tuple[Any, ...]) -> tuple[list[Tensor], list[Any]]:
    count = len(swap.signature.want_gradients)
    return list(inputs[:count]), list(inputs[count:])


class _Through(torch.autograd.Function):
    """Has the first tensor's values, and passes its gradient to the second."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, original: Tensor) -> Tensor:
        return values.clone()  # a view could not be written to. Inductor drops the copy

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        return None, given[0]


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, keeps_tape: bool, sizes: list[Any], *tensors: Tensor) -> Any:
        ctx.key, ctx.sizes, kept = key, sizes, []
        if keeps_tape:
            # Saving the results too keeps Inductor from using their memory for something else.
            kept = torch.ops.harness.swapped_taped(key, list(tensors), sizes)
            results = kept[:-1]
        else:
            results = torch.ops.harness.swapped(key, list(tensors), sizes)
        ctx.save_for_backward(*tensors, *kept)
        gives = _SWAPS[key].signature.give_gradients
        ctx.mark_non_differentiable(
            *(e for e, flag in zip(results, gives, strict=True) if not flag)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        swap = _SWAPS[ctx.key]
        tensors, kept = _split(swap, ctx.saved_tensors)
        passed = [e for e, flag in zip(given, swap.signature.give_gradients, strict=True) if flag]
        found = iter(torch.ops.harness.swapped_gradient(ctx.key, tensors, ctx.sizes, passed, kept))
        return (
            None,
            None,
            None,
            *(next(found) if e else None for e in swap.signature.want_gradients),
        )


def _swapped(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return _SWAPS[key].forward(tensors, sizes)


def _taped(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Returns the results and a token. The tape lives as long as the token's memory does."""
    results, taped = _SWAPS[key].forward_taped(tensors, sizes)
    token = _token()
    vars(token.untyped_storage())["taped"] = taped
    return [*results, token]


def _gradient(
    key: str, tensors: list[Tensor], sizes: list[int], given: list[Tensor], kept: list[Tensor]
) -> list[Tensor]:
    taped = vars(kept[-1].untyped_storage()).pop("taped", None) if kept else None
    # Inductor may have worked an input out again, and let go of the one that is on the tape.
    if taped and taped.addresses != [each.data_ptr() for each in (*tensors, *kept[:-1])]:
        taped = None
    return _SWAPS[key].backward(tensors, sizes, given, taped)


def _token() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _fake_swapped(key: str, tensors: list[Tensor], sizes: list[Any]) -> list[Tensor]:
    swap = _SWAPS[key]
    with torch.no_grad():
        pairs = zip(swap.original(sizes, *tensors), swap.signature.orders, strict=True)
    return [
        torch.empty_permuted(each.shape, order, dtype=each.dtype, device=each.device)
        for each, order in pairs
    ]


def _fake_taped(key: str, tensors: list[Tensor], sizes: list[Any]) -> list[Tensor]:
    return [*_fake_swapped(key, tensors, sizes), _token()]


def _fake_gradient(key: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    pairs = zip(tensors, _SWAPS[key].signature.want_gradients, strict=True)
    return [each.new_empty(each.shape) for each, is_wanted in pairs if is_wanted]


def _define(name: str, more: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    schema = f"{name}(str key, Tensor[] tensors, SymInt[] sizes{more}) -> Tensor[]"
    library: Any = _LIBRARY
    library.define(schema, tags=[torch.Tag.needs_exact_strides])
    library.impl(name, real, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"harness::{name}", fake, lib=library)


_define("swapped", "", _swapped, _fake_swapped)
_define("swapped_taped", "", _taped, _fake_taped)
_define("swapped_gradient", ", Tensor[] given, Tensor[] kept", _gradient, _fake_gradient)
