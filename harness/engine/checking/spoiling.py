"""Plainly wrong answers, which any check worth trusting rejects."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.checking.differences import pieces_of

# A kernel could skip the work behind this share of an output, unnoticed.
_MOST_NAN = 0.1


@dataclass(frozen=True)
class Spoil:
    name: str
    apply: Callable[[Tensor], Tensor]


def spoils_for(outputs: list[Tensor]) -> list[Spoil]:
    """Returns the ways to spoil this answer, zeros first. An answer of zeros has none."""
    if not any(_computable(each).any() for each in outputs):
        return []
    spoils = [Spoil("an output of all zeros", torch.zeros_like)]
    if any(each.is_floating_point() and _computable(each).any() for each in outputs):
        spoils.append(Spoil("an output that is 15% too small", _shrunk))
    return [*spoils, Spoil("an output that lacks a row", _without_a_row)]


def _computable(output: Tensor) -> Tensor:
    return output.bfloat16() if output.is_floating_point() and output.itemsize == 1 else output


def _shrunk(output: Tensor) -> Tensor:
    return (_computable(output) * 0.85).to(output.dtype) if output.is_floating_point() else output


def _without_a_row(output: Tensor) -> Tensor:
    """Returns the output with zeros for its largest row, since zeros may be right for another."""
    if not output.numel():
        return output
    rows = _computable(output).reshape(-1, output.shape[-1] if output.dim() > 1 else 1).clone()
    rows[(rows if rows.dtype == torch.bool else rows.abs()).sum(1).argmax()] = 0
    return rows.reshape(output.shape).to(output.dtype)


def has_nan(output: Tensor) -> bool:
    return any(_computable(piece).isnan().any() for piece in pieces_of(output))


def why_not_finite(outputs: list[Tensor]) -> str | None:
    """Returns why the outputs are too full of NaN or infinity to be checked, if they are.

    Infinities may be a mask's, as long as something else is there to check.
    """
    finite = 0
    for index, output in enumerate(outputs):
        nans = 0
        for piece in map(_computable, pieces_of(output)):
            nans, finite = nans + int(piece.isnan().sum()), finite + int(piece.isfinite().sum())
        if nans > _MOST_NAN * output.numel():
            share = f"{nans / output.numel():.0%}"
            return (
                f"the reference is NaN in {share} of output {index}, on the inputs that were made"
            )
    if not finite and any(each.numel() for each in outputs):
        return "the reference is infinite throughout, on the inputs that were made"
    return None
