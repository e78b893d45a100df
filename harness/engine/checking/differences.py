"""How far outputs lie from the expected ones, gathered piece by piece in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from harness.core.request import Tolerance

_PIECE_ELEMENTS = 2**23


@dataclass
class Difference:
    """For one output. `scale` is the root mean square of all its expected values."""

    scale: float = 0.0
    tolerance: Tolerance | None = None
    error_squares: float = 0.0
    expected_squares: float = 0.0
    elements: int = 0
    # The largest error of an element, in units of that element's allowance.
    worst: float = 0.0
    worst_at: str = ""

    @property
    def relative_l2(self) -> float:
        if not self.expected_squares:
            return math.inf if self.error_squares else 0.0
        return math.sqrt(self.error_squares / self.expected_squares)

    @property
    def expected_rms(self) -> float:
        return math.sqrt(self.expected_squares / max(1, self.elements))

    def add(self, actual: torch.Tensor, expected: torch.Tensor, origin: tuple[int, ...]) -> None:
        """`origin` is where this part begins in the whole output."""
        if not actual.numel():
            return
        if actual.is_complex():
            actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
        # fp32 holds neither the squares of all fp32 values nor all int32 ones.
        wide = torch.float64 if actual.element_size() >= 4 else torch.float32
        actual, expected = torch.atleast_1d(actual), torch.atleast_1d(expected)
        start = (*origin, *[0] * actual.dim())[: actual.dim()]
        for got, want, at in _pieces(actual, expected, start):
            self._add_piece(got.to(wide), want.to(wide), at, actual.is_floating_point())

    def _add_piece(
        self, got: torch.Tensor, want: torch.Tensor, origin: tuple[int, ...], inexact: bool
    ) -> None:
        # Each kind of operator costs a new process 20 ms to load on a GPU, so few are used.
        error, size = (got - want).abs_(), want.abs()
        error_squares = float((error * error).sum())
        if not math.isfinite(error_squares):
            # A NaN or an infinity is right only where the reference has the same.
            same = (got == want) | (got.isnan() & want.isnan())
            error.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
            size.nan_to_num_(0, 0)
            error_squares = float((error * error).sum())
        row_squares = (size * size).sum(-1, keepdim=True)
        self.error_squares += error_squares
        self.expected_squares += float(row_squares.sum())
        self.elements += got.numel()
        if self.tolerance:
            allowance = size * (self.tolerance.rtol or 0) + (self.tolerance.atol or 0)
        elif inexact:
            # Sums cancel, so an element near zero has the error of its neighbours.
            allowance = size + (row_squares / got.shape[-1]).sqrt_().clamp_(min=self.scale)
        else:
            allowance = torch.zeros_like(size)
        # No error within no allowance is 0 / 0.
        ratios = (error / allowance).nan_to_num_(0, math.inf)
        index = _unravelled(int(ratios.argmax()), ratios.shape)
        if (worst := float(ratios[index])) > self.worst:
            where = [offset + each for offset, each in zip(origin, index, strict=True)]
            self.worst = worst
            self.worst_at = f"{float(got[index]):.6g} at {where}, expected {float(want[index]):.6g}"


def _unravelled(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def _pieces(
    actual: torch.Tensor, expected: torch.Tensor, origin: tuple[int, ...]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]]:
    if actual.numel() <= _PIECE_ELEMENTS:
        yield actual, expected, origin
        return
    dim = next(dim for dim, size in enumerate(actual.shape) if size > 1)
    step = max(1, _PIECE_ELEMENTS * actual.shape[dim] // actual.numel())
    parts = zip(actual.split(step, dim), expected.split(step, dim), strict=True)
    for index, (got, want) in enumerate(parts):
        yield from _pieces(
            got, want, (*origin[:dim], origin[dim] + index * step, *origin[dim + 1 :])
        )
