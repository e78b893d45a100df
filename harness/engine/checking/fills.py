"""Finds values such as a mask's -1e9, beside which any error in the others looks small."""

import itertools
import math

import torch

from harness.engine.checking.differences import pieces_of

# Magnitudes are counted by powers of two, above this one.
_LOWEST = -64
# Fills are 32 or more, span three powers at most, and have two empty ones below them.
_LEAST_POWER, _MOST_SPAN, _LEAST_GAP = 5, 3, 2


class Magnitudes:
    """Gathers the powers of two that occur in one output, part by part."""

    def __init__(self) -> None:
        self._powers: set[int] = set()

    def add(self, output: torch.Tensor) -> None:
        for piece in pieces_of(output) if output.is_floating_point() and output.numel() else ():
            powers = piece.float().abs().log2_().nan_to_num_(_LOWEST, _LOWEST, _LOWEST)
            # Torch refuses histc where a task has asked for deterministic algorithms.
            counts = powers.sub_(_LOWEST).clamp_(min=0).int().flatten().bincount().tolist()
            self._powers |= {_LOWEST + at for at, count in enumerate(counts) if at and count}

    @property
    def fills_from(self) -> float:
        """Returns the magnitude from which a value is a fill, or infinity if there are none."""
        powers, threshold = sorted(self._powers, reverse=True), math.inf
        top = max(powers, default=0)
        for power, below in itertools.pairwise(powers):
            if power < _LEAST_POWER or top - power >= _MOST_SPAN:
                break
            if power - below > _LEAST_GAP:
                top, threshold = below, 2.0 ** (power - 1)
        return threshold
