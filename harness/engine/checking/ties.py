"""Of the answers that near-ties allow, finds the one that is nearest to a kernel's.

Indices that a kernel returns are checked, and the reference then goes on from them. Any other
decision is made again and again on values that are nudged by their rounding error, and each element
of the answer may agree with any of those runs.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from harness.engine.checking.decisions import Decide, Decision

# Returns the reference's outputs, with its decisions made by the given function.
DecidingReference = Callable[[Decide], list[Tensor]]

_MOST_RUNS = 256
# Too few elements to judge an output by their statistics.
_FEW_ELEMENTS = 256
# A row that this many nudged runs have left alone depends on no near-tie.
_SETTLED_AFTER = 48
# Near-ties never explain this relative error, once a few runs have been tried.
_HOPELESS, _HOPELESS_AFTER = 0.5, 4
# Of the whole nudge. Small ones find the likely flips in a crowded tie, and large ones the rare.
_SHARES = (1.0, 0.5, 1.0, 0.25)
# Scores often pass through an exponential, which magnifies their error.
_SELECTION_MARGIN = 2
_MOSTLY = 0.8
_EXACT_TIE, _TINY = 1e-12, 1e-300
_LEAST_FILL = 1e3


class Noting:
    """Makes the usual choices, and keeps them."""

    def __init__(self) -> None:
        self.choices: list[Tensor] = []
        self.selections: list[int] = []

    def __call__(self, decision: Decision) -> Tensor:
        self.choices.append(decision.choice())
        if decision.selects and not decision.pools:  # whose indices must lie in their windows
            self.selections.append(decision.number)
        return self.choices[-1]

    def again(self, decision: Decision) -> Tensor:
        """Returns the choice that was kept for this decision, to repeat it in another run."""
        own, kept = decision.choice(), self.choices[decision.number :][:1]
        return kept[0] if kept and kept[0].shape == own.shape else own


def nearest_answer(
    run: DecidingReference,
    outputs: list[Tensor],
    error: float,
    misfits: Callable[[list[Tensor]], list[Tensor]],
) -> list[Tensor] | None:
    """Returns the allowed answer nearest to `outputs`, or None if the reference decides nothing.

    `error` is the relative rounding error of a computed value. `misfits` gives, for each output,
    the elements that are too far from an answer.
    """
    noting = Noting()
    try:
        plain = run(noting)
    except Exception:  # not every reference can run while it is watched
        return None
    if not noting.choices:
        return None
    shown = _shown_indices(noting, plain, outputs)
    is_hidden = len(shown) < len(noting.choices)
    del noting
    nearest = first = run(_Nudging(shown, error, None)) if shown else plain
    still = [torch.ones_like(each, dtype=torch.bool) for each in outputs]
    for turn in range(_MOST_RUNS if is_hidden else 0):
        wrong = misfits(nearest)
        if not any(each.any() for each in wrong):
            break
        if turn >= _SETTLED_AFTER and any(
            each.any() for each in map(torch.logical_and, wrong, still)
        ):
            break
        if turn == _HOPELESS_AFTER and any(map(_is_hopeless, outputs, nearest)):
            break
        with contextlib.suppress(RuntimeError, AssertionError):  # it may give other sizes
            other = run(_Nudging(shown, error, turn))
            still = [
                rows & _same_rows(a, b) for rows, a, b in zip(still, first, other, strict=True)
            ]
            nearest = list(map(_nearer, outputs, nearest, other))
    return first if any(map(_is_rescaled, outputs, first, nearest)) else nearest


def _same_rows(one: Tensor, other: Tensor) -> Tensor:
    same = _wide(one) == _wide(other)
    return same.all(-1, keepdim=True) if same.dim() > 1 else same


def _is_rescaled(got: Tensor, plain: Tensor, nearest: Tensor) -> bool:
    """Says whether the near-ties only explain away an error of scale.

    They could where each element has one, as in quantising.
    """
    if not got.is_floating_point() or got.numel() < _FEW_ELEMENTS:
        return False
    got, plain, nearest = (_wide(each).nan_to_num(0, 0, 0) for each in (got, plain, nearest))
    error, left = (got - plain).norm(), (got - nearest).norm()
    along = ((got - plain) * plain).sum().abs() / plain.norm()
    return bool(along > _MOSTLY * error and left > (1 - _MOSTLY) * error)


def _wide(tensor: Tensor) -> Tensor:
    if tensor.is_complex() or tensor.dtype == torch.float32:
        return tensor
    return tensor.float() if tensor.itemsize < 4 else tensor.double()


def _nearer(got: Tensor, one: Tensor, other: Tensor) -> Tensor:
    got, one, other = _wide(got), _wide(one), _wide(other)
    is_nearer = (got == other) | ((got - other).abs() < (got - one).abs())
    return torch.where(is_nearer, other, one)


def _is_hopeless(got: Tensor, want: Tensor) -> bool:
    errors = (_wide(got) - _wide(want)).abs() > _HOPELESS * _wide(want).abs()
    return got.numel() > _FEW_ELEMENTS and float(errors.sum()) > _HOPELESS * got.numel()


def _shown_indices(noting: Noting, plain: list[Tensor], outputs: list[Tensor]) -> dict[int, Tensor]:
    """Returns the kernel's indices for each selection whose indices (or first ones) it returns."""
    shown = {}
    for number in noting.selections:
        indices = torch.atleast_1d(noting.choices[number])
        for want, got in zip(plain, outputs, strict=True):
            if want.is_floating_point() or want.is_complex():
                continue
            kept = indices[..., : want.numel() * indices.shape[-1] // indices.numel()]
            if want.numel() and torch.equal(kept.flatten(), want.flatten().long()):
                shown[number] = got.long().reshape(kept.shape)
    return shown


class _Nudging:
    """Makes each decision on values that are moved by up to their rounding error.

    Turn 0 nudges thresholds up and turn 1 down. With no turn, it nudges nothing.
    """

    def __init__(self, shown: dict[int, Tensor], error: float, turn: int | None) -> None:
        self._shown, self._error, self._turn = shown, error, turn

    def __call__(self, decision: Decision) -> Tensor:
        if decision.number in self._shown and decision.selects:
            return self._followed(decision, self._shown[decision.number])
        operand, turn = decision.operand, self._turn
        is_free = decision.is_rounded or not (decision.compares or decision.kwargs.get("stable"))
        if turn is None or not (operand.is_floating_point() and is_free):
            return decision.choice()
        nudge = self._leeway(decision)
        if turn < 2 and not decision.selects:
            nudge *= (1, -1)[turn]
        else:
            generator = torch.Generator(operand.device).manual_seed(turn << 20 | decision.number)
            noise = torch.empty_like(nudge).uniform_(-1, 1, generator=generator)
            share = _SHARES[turn % len(_SHARES)]
            # The whole nudge goes to its limits, apart from a trace that still breaks exact ties.
            nudge *= noise * share if share < 1 else (noise.sign() + noise / 8) / 1.125
        if decision.compares:
            # Equality is no accident of rounding, as with a rectifier's zeros.
            nudge = nudge * (operand != decision.setting(1, "other", 0))
        return decision.choice(operand.double() + nudge)

    def _leeway(self, decision: Decision) -> Tensor:
        """Returns how far another kernel's value of each element may lie from the reference's."""
        operand = decision.operand
        error = _EXACT_TIE
        if decision.is_rounded:
            error = max(self._error, torch.finfo(operand.dtype).eps if operand.itemsize > 1 else 0)
            error *= _SELECTION_MARGIN if decision.selects else 1
        size = operand.double().abs().nan_to_num(0, 0)
        # Sums cancel, so a small value has the error of a typical one. Fills are not typical.
        dim = decision.dim if decision.selects and decision.dim is not None else -1
        unmasked = size.masked_fill(size >= _LEAST_FILL, torch.nan)
        leeway = error * (size + unmasked.nanmedian(dim, keepdim=True).values.nan_to_num(0))
        # Zeros tie too.
        return leeway.clamp(min=_TINY) if decision.selects else leeway

    def _followed(self, decision: Decision, theirs: Tensor) -> Tensor:
        """Returns the reference's indices, but the kernel's in each row where they are as good."""
        own = decision.choice()
        if decision.kwargs.get("stable") and not decision.is_rounded:
            return own
        if theirs.numel() != own.numel():
            theirs = _completed(theirs, own)
        operand, ours, dim = decision.along(own)
        theirs = theirs.reshape(ours.shape)
        inside = theirs.clamp(0, operand.shape[dim] - 1)
        leeway, values = self._leeway(decision).reshape(operand.shape), operand.double()
        got, want = values.gather(dim, inside), values.gather(dim, ours)
        if decision.name == "topk" and not decision.setting(4, "sorted", True):
            (got, _), (want, order) = got.sort(dim), want.sort(dim)
            ours_in_order = ours.gather(dim, order)
        else:
            ours_in_order = ours
        near = (got == want) | ((got - want).abs() <= 2 * leeway.gather(dim, ours_in_order))
        is_distinct = (inside.sort(dim).values.diff(dim=dim) != 0).all(dim, keepdim=True)
        is_right = (near & (inside == theirs)).all(dim, keepdim=True) & is_distinct
        return torch.where(is_right, theirs, ours).reshape(own.shape)


def _completed(first: Tensor, own: Tensor) -> Tensor:
    """Returns a kernel's first indices of each row, then the reference's others in their order."""
    count = first.shape[-1]
    ordered = first.sort(-1).values
    places = torch.searchsorted(ordered, own.contiguous()).clamp(max=count - 1)
    is_taken = ordered.gather(-1, places) == own
    rest = own.gather(-1, is_taken.byte().argsort(dim=-1, stable=True))
    return torch.cat([first, rest[..., : own.shape[-1] - count]], -1)
