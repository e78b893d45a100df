"""How large an error may be: over the whole of an output, and in its worst element."""

import math
from dataclasses import dataclass

import torch

from harness.engine.checking.differences import Difference

# Bounds on the relative L2 error. For the narrow types this is the machine epsilon, about four
# times the error of rounding once. The wide ones must also cover long sums in any order.
_L2_BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5}
_TF32_BOUND = torch.finfo(torch.float16).eps
# The worst of a billion elements lies a few times further out than the typical one.
_WORST_OVER_L2 = 4
_OVER_OWN_ERROR = 3
_MOST_OVER_TYPICAL = 10  # so that a typical row of zeros still fails
# Looser bounds would pass an output that is 5% too large, or that lacks a typical row.
_LOOSEST_L2, _LOOSEST_WORST = 0.05, 0.4


@dataclass(frozen=True)
class Bound:
    l2: float
    worst: float  # in units of an element's allowance

    def holds_for(self, difference: Difference) -> bool:
        return difference.worst <= self.worst and difference.relative_l2 <= self.l2

    def widened_by(self, own: Difference) -> "Bound":
        """Returns a bound that also allows for `own`, the reference's own rounding error."""
        l2 = max(self.l2, _OVER_OWN_ERROR * own.relative_l2)
        return Bound(l2, max(_WORST_OVER_L2 * l2, _OVER_OWN_ERROR * own.worst))

    def is_too_loose_for(self, usual: "Bound") -> bool:
        """Says whether this bound has been widened so far that it could pass a wrong answer.

        Integers have no error, so their bound is never widened.
        """
        if not usual.l2:
            return self != usual
        return self.l2 > max(usual.l2, _LOOSEST_L2) or self.worst > _LOOSEST_WORST


TOLERATED = Bound(math.inf, 1.0)  # the user's rtol and atol are in the allowances


def gradient_scale(own: Difference) -> float:
    """Returns the least size that an element of a gradient is taken to have.

    A backward kernel reads the forward pass's rounded output. So a row whose large terms cancel, as
    in causal attention's first queries, has the error of the large rows beside it.
    """
    return max(own.scale, min(own.loudest / 4, _MOST_OVER_TYPICAL * own.scale))


def rounding_error(dtype: torch.dtype, tf32: bool) -> float:
    """Returns the relative error of a value that is computed from inputs of this type.

    Types of eight bits are only for storage, and count as bf16.
    """
    if dtype.itemsize == 1 or not dtype.is_floating_point:
        dtype = torch.bfloat16
    return max(_L2_BOUNDS.get(dtype) or torch.finfo(dtype).eps, _TF32_BOUND if tf32 else 0)


def usual_bound(output: torch.dtype, inputs: torch.dtype, tf32: bool) -> Bound:
    if not (output.is_floating_point or output.is_complex):
        return Bound(0.0, 0.0)
    if output.itemsize == 1:
        # Any element may be rounded the other way, but few are.
        l2 = torch.finfo(output).eps / _WORST_OVER_L2
    else:
        # An fp32 output of bf16 inputs may pass through bf16.
        dtypes = [output.to_real(), *([inputs] if inputs.itemsize > 1 else [])]
        l2 = max(rounding_error(each, tf32) for each in dtypes)
    return Bound(l2, _WORST_OVER_L2 * l2)
