"""A value that marks an element as not written yet."""

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FOR_INTEGERS = 117


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Fills the tensor with a value that is hardly ever right, and returns it.

    A float gets all of its bits set. That is a NaN, but not the one that arithmetic gives.
    """
    with torch.inference_mode():
        bits, value = _bits(tensor)
        bits.fill_(value)
    return tensor


def is_poison(tensor: torch.Tensor) -> torch.Tensor:
    """Returns which elements hold that value. A boolean has none to spare."""
    if tensor.dtype == torch.bool:
        return torch.zeros_like(tensor)
    bits, value = _bits(tensor)
    return (bits == value).all(-1) if tensor.is_complex() else bits == value


def _bits(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if real.is_floating_point():
        return real.view(_INTEGERS[real.itemsize]), -1
    return real, _FOR_INTEGERS
