"""Holds a kernel's results against those of the nodes that it stands for, on the model's values."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness.engine.checking.bounds import gradient_scale, usual_bound
from harness.engine.checking.differences import Difference
from harness.engine.internals import storage_id


class Wrong(Exception):
    pass


def require_right(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    exactly: Callable[[], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    is_tf32: bool,
    are_gradients: bool = False,
) -> None:
    """Raises Wrong unless the results are the expected ones, up to rounding.

    `exactly` gives them in a wider dtype. It is called if the usual bound does not hold, since
    the original's own error may be the larger one.
    """
    what = "gradient" if are_gradients else "result"
    given = [each.dtype for each in (*inputs, *expected) if each.is_floating_point()]
    narrowest = min(given, key=lambda dtype: dtype.itemsize, default=torch.float32)
    wide: Sequence[Tensor] = ()
    for at, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if (got.shape, got.dtype, got.device) != (want.shape, want.dtype, want.device):
            raise Wrong(f"its {what} is {_form(got)}, not {_form(want)}")
        usual, error = usual_bound(want.dtype, narrowest, is_tf32), _difference(got, want)
        if usual.holds_for(error):
            continue
        with contextlib.suppress(RuntimeError):  # the nodes may name their dtypes
            wide = wide or exactly()
        if wide:
            own = _difference(want, wide[at])
            least = gradient_scale(own) if are_gradients else 0
            bound = usual.widened_by(_difference(want, wide[at], least))
            if not bound.is_too_loose_for(usual) and bound.holds_for(
                _difference(got, wide[at], least)
            ):
                continue
        raise Wrong(f"its {what} has {error.worst_at}")


def can_tell(expected: Sequence[Tensor]) -> bool:
    """Returns whether a wrong kernel would show. It would not on zeros, as from a new adapter."""
    return any(bool(each.nan_to_num(0, 0, 0).any()) for each in expected)


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns copies with the same strides, gaps and broadcasts too."""
    copies = []
    for each in (tensor.detach() for tensor in tensors):
        span = sum(
            stride * (size - 1) for size, stride in zip(each.shape, each.stride(), strict=True)
        )
        whole = each.as_strided([span + 1 if each.numel() else 0], [1]).clone()
        copies.append(whole.as_strided(each.shape, each.stride()))
    return copies


def are_same(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> bool:
    pairs = zip(tensors, copies, strict=True)
    return all(bool(((a == b) | ((a != a) & (b != b))).all()) for a, b in pairs)


def share_memory(results: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Returns whether a result lies in the memory of another, or of one of the others."""
    own = set(map(storage_id, results))
    return len(own) < len(results) or not own.isdisjoint(map(storage_id, others))


def _difference(actual: Tensor, expected: Tensor, least_scale: float = 0) -> Difference:
    finite = expected.nan_to_num(0, 0, 0) if expected.is_floating_point() else expected
    wide = finite if finite.is_floating_point() or finite.is_complex() else finite.float()
    rms = float(torch.linalg.vector_norm(wide.to(torch.promote_types(wide.dtype, torch.float32))))
    difference = Difference(max(least_scale, rms / max(1, expected.numel()) ** 0.5))
    difference.add(actual, expected, ())
    return difference


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
