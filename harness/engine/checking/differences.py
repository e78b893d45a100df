"""How far outputs lie from the expected ones, gathered piece by piece in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from harness.core.request import Tolerance

_PIECE_ELEMENTS = 2**23


@dataclass
class Difference:
    """Accumulates the error of one output.

    `scale` is the root mean square of all its expected values but the fills.
    """

    scale: float = 0.0
    tolerance: Tolerance | None = None
    # An expected value of this size or more, such as a mask's -1e9, says nothing of its neighbours.
    fills_from: float = math.inf
    error_squares: float = 0.0
    expected_squares: float = 0.0
    elements: int = 0
    loudest: float = 0.0  # the root mean square of the largest expected row
    # The largest error of an element, in units of that element's allowance.
    worst: float = 0.0
    worst_at: str = ""

    def blank(self) -> "Difference":
        return Difference(self.scale, self.tolerance, self.fills_from)

    @property
    def relative_l2(self) -> float:
        if not self.expected_squares:
            return math.inf if self.error_squares else 0.0
        return math.sqrt(self.error_squares / self.expected_squares)

    @property
    def expected_rms(self) -> float:
        return math.sqrt(self.expected_squares / max(1, self.elements))

    def add(self, actual: torch.Tensor, expected: torch.Tensor, origin: tuple[int, ...]) -> None:
        """Adds the error of one part, which begins at `origin` in the whole output."""
        if not actual.numel():
            return
        inexact = actual.is_floating_point() or actual.is_complex()
        actual, expected = _real(actual), _real(expected)
        start = (*origin, *[0] * actual.dim())[: actual.dim()]
        for got, want, at in paired_pieces(actual, expected, start):
            got, want = got.to(_wide(actual)), want.to(_wide(actual))
            ratios = self._ratios(got, want, inexact)
            index = _unravelled(int(ratios.argmax()), ratios.shape)
            if (worst := float(ratios[index])) > self.worst:
                where = [offset + each for offset, each in zip(at, index, strict=True)]
                described = f"{float(got[index]):.6g} at {where}, expected {float(want[index]):.6g}"
                self.worst, self.worst_at = worst, described

    def ratios(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Returns each element's error over its allowance, and counts them as `add` does."""
        if not actual.numel():
            return torch.zeros(actual.shape, device=actual.device)
        inexact, got = actual.is_floating_point() or actual.is_complex(), _real(actual)
        ratios = self._ratios(got.to(_wide(got)), _real(expected).to(_wide(got)), inexact)
        return (ratios.amax(-1) if actual.is_complex() else ratios).reshape(actual.shape)

    def _ratios(self, got: torch.Tensor, want: torch.Tensor, inexact: bool) -> torch.Tensor:
        # Each kind of operator costs a new process 20 ms to load on a GPU, so few are used.
        error, size = (got - want).abs_(), want.abs()
        error_squares = float((error * error).sum())
        if not math.isfinite(error_squares):
            # A NaN or an infinity is right only where the reference has the same.
            same = (got == want) | (got.isnan() & want.isnan())
            error.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
            size.nan_to_num_(0, 0)
            error_squares = float((error * error).sum())
        usual, count = size, got.numel()
        if math.isfinite(self.fills_from):
            is_fill = size >= self.fills_from
            usual, count = size.masked_fill(is_fill, 0), count - int(is_fill.sum())
            error_squares = float(error.masked_fill(is_fill, 0).square().sum())
        row_squares = (usual * usual).sum(-1, keepdim=True)
        self.error_squares += error_squares
        self.expected_squares += float(row_squares.sum())
        self.elements += count
        self.loudest = max(self.loudest, math.sqrt(float(row_squares.max()) / got.shape[-1]))
        if self.tolerance:
            allowance = size * (self.tolerance.rtol or 0) + (self.tolerance.atol or 0)
        elif inexact:
            # Sums cancel, so an element near zero has the error of its neighbours.
            allowance = size + (row_squares / got.shape[-1]).sqrt_().clamp_(min=self.scale)
        else:
            allowance = torch.zeros_like(size)
        # No error within no allowance is 0 / 0.
        return (error / allowance).nan_to_num_(0, math.inf)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    real: torch.Tensor = torch.atleast_1d(
        torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    )
    return real


def _wide(tensor: torch.Tensor) -> torch.dtype:
    """Returns the dtype in which this tensor's errors are computed.

    fp32 holds neither the squares of all fp32 values nor all int32 ones.
    """
    return torch.float64 if tensor.element_size() >= 4 else torch.float32


def pieces_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return (piece for piece, _, _ in paired_pieces(tensor, tensor, (0,) * tensor.dim()))


def _unravelled(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def paired_pieces(
    actual: torch.Tensor, expected: torch.Tensor, origin: tuple[int, ...]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]]:
    """Yields the same small piece of both tensors, with the place at which it begins."""
    if actual.numel() <= _PIECE_ELEMENTS:
        yield actual, expected, origin
        return
    dim = next(dim for dim, size in enumerate(actual.shape) if size > 1)
    step = max(1, _PIECE_ELEMENTS * actual.shape[dim] // actual.numel())
    parts = zip(actual.split(step, dim), expected.split(step, dim), strict=True)
    for index, (got, want) in enumerate(parts):
        yield from paired_pieces(
            got, want, (*origin[:dim], origin[dim] + index * step, *origin[dim + 1 :])
        )
