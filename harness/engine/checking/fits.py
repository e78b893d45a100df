"""Finds one factor or offset that turns the expected values into a wrong answer's."""

import math
from dataclasses import dataclass

import torch

# With fewer values to each factor, a fit could be chance.
_LEAST_VALUES = 4
# A fit leaves at most the first share of the error. Beyond the second, only rounding may be left.
_MOST_LEFT, _SURELY_FITS = 0.45, 0.01
_GROUPS = {"": None, "row": -1, "column": -2}


@dataclass(frozen=True)
class Fit:
    kind: str  # "factor" or "offset"
    group: str  # "row" or "column" where each has its own, and otherwise empty
    value: float = 0  # of a fit without groups

    def agrees_with(self, other: "Fit") -> bool:
        is_close = math.isclose(self.value, other.value, rel_tol=0.01)
        return (self.kind, self.group) == (other.kind, other.group) and is_close

    def __str__(self) -> str:
        if self.group:
            article = "a" if self.kind == "factor" else "an"
            return f"off by {article} {self.kind} that its {self.group} shares"
        if self.kind == "offset":
            return f"{abs(self.value):.3g} too {'high' if self.value > 0 else 'low'}"
        places = max(4, 2 - math.floor(math.log10(abs(self.value - 1) or 1)))
        if self.value > 1:
            return f"{self.value:.{places}g} times too large"
        return f"{self.value:.{places}g} times what it should be"


def fit_of(got: torch.Tensor, want: torch.Tensor, bound: float) -> Fit | None:
    """Returns the simplest least-squares fit that leaves a relative L2 error within `bound`."""
    error = float((got - want).norm())
    rounding = bound * float(want.norm()) if math.isfinite(bound) else 0
    allowed = min(_MOST_LEFT * error, max(rounding, _SURELY_FITS * error))
    if not 0 < error < math.inf:
        return None
    if got.dim() > 1:
        got, want = got.flatten(0, -2), want.flatten(0, -2)
    for group, dim in _GROUPS.items():
        values = got.numel() if dim is None else got.shape[dim] if got.dim() > 1 else 0
        if values < _LEAST_VALUES:
            continue
        products, squares = (each.sum(dim, keepdim=True) for each in (got * want, want * want))
        factor = (products / squares).nan_to_num(1)
        offset = (got - want).mean(dim, keepdim=True)
        fits = [("factor", factor, want * factor, 1), ("offset", offset, want + offset, 0)]
        for kind, value, fitted, neutral in fits:
            if float((got - fitted).norm()) <= allowed and _moves_most(
                (value - neutral).abs()[squares > 0]
            ):
                return Fit(kind, group, 0 if group else float(value))
    return None


def _moves_most(changes: torch.Tensor) -> bool:
    """Says whether most groups are affected. Where few are, it says more to name those."""
    moved = changes > _SURELY_FITS * (changes.max() if changes.numel() else 0)
    return 2 * int(moved.sum()) > moved.numel()
