"""Says where an answer is wrong, and what its wrong elements have in common."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from harness.core.measurement import Fault
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.fits import Fit, fit_of
from harness.engine.checking.places import place_of
from harness.engine.checking.poison import is_poison
from harness.engine.checking.reference import outputs_in

# A claim about the wrong elements must hold for this share of them.
_NEARLY_ALL = 0.99


@dataclass(frozen=True)
class Diagnosis:
    fault: Fault
    error: float | None  # relative L2, in which what is not finite counts as zero
    wrong: int  # elements
    has_unwritten: bool


def diagnosis_of(oracle: Oracle, answer: object) -> Diagnosis | None:
    """Describes the first output that is wrong.

    Returns None if its values are not at fault, or if there is no memory to look at them in.
    """
    outputs = outputs_in(answer)
    with contextlib.suppress(torch.OutOfMemoryError):
        if (index := oracle.first_wrong(outputs)) is not None:
            return _diagnosis(oracle, outputs, index)
    return None


def _diagnosis(oracle: Oracle, outputs: list[torch.Tensor], index: int) -> Diagnosis:
    output, tally = outputs[index], _Tally(oracle.l2_bound(index))
    wrong, unwritten = (torch.zeros_like(output, dtype=torch.bool) for _ in range(2))
    for at, got, want, is_wrong in oracle.misfits(outputs, index):
        unwritten[at] = is_wrong & is_poison(got)
        wrong[at] = is_wrong & ~unwritten[at]
        tally.add(got, want, wrong[at], unwritten[at])
    missing, total = int(unwritten.sum()), output.numel()
    count, said = missing + tally.wrong, []
    if missing:
        said.append(f"{place_of(unwritten)}: never written ({_share(missing, total)}).")
    if any(oracle.is_near([*outputs[:index], e, *outputs[index + 1 :]]) for e in _turned(output)):
        said.append("The last two dimensions are transposed.")
    elif fit := tally.fit_of_all:
        count = total
        said.append(f"Every {'other ' if missing else ''}element is {fit}.")
    elif tally.wrong:
        said.append(f"{place_of(wrong)}: {tally.cause} ({_share(tally.wrong, total)}).")
    elif not missing:
        said.append("No element is far off, but all together are. Check the precision of its sums.")
    where = " ".join([f"Output {index}.", *said] if len(outputs) > 1 else said)
    return Diagnosis(Fault(100 * count / total, where), tally.error, count, bool(missing))


def _share(count: int, total: int) -> str:
    return f"{float(f'{100 * count / total:.2g}'):g}% of the output"


def with_remark(diagnosis: Diagnosis, remark: str) -> Diagnosis:
    fault = dataclasses.replace(diagnosis.fault, where=f"{diagnosis.fault.where} {remark}")
    return dataclasses.replace(diagnosis, fault=fault)


def _turned(output: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields what the output would be, had its memory been written in the transposed order."""
    if output.dim() > 1 and min(output.shape[-2:]) > 1:
        *batch, rows, columns = output.shape
        yield output.reshape(*batch, columns, rows).mT


class _Tally:
    """Gathers what the pieces of one output show."""

    def __init__(self, bound: float) -> None:
        self._bound, self.wrong = bound, 0
        self._kinds = dict.fromkeys(["NaN", "infinite", "zero"], 0)
        self._fits_of_all: list[Fit | None] = []
        self._fits_of_wrong: list[Fit | None] = []
        self._error_squares = self._expected_squares = 0.0

    def add(
        self, got: torch.Tensor, want: torch.Tensor, is_wrong: torch.Tensor, unwritten: torch.Tensor
    ) -> None:
        self.wrong += (wrong := int(is_wrong.sum()))
        is_real = got.is_floating_point()
        wide = torch.complex128 if got.is_complex() else torch.float64
        got, want = got.to(wide), want.to(wide)
        for kind, holds in zip(self._kinds, (got.isnan(), got.isinf(), got == 0), strict=True):
            self._kinds[kind] += int((holds & is_wrong).sum())
        counts = want.isfinite()
        want = want.where(counts, 0)
        errors = got.where(counts & got.isfinite(), 0) - want
        self._error_squares += float(errors.abs().square().sum())
        self._expected_squares += float(want.abs().square().sum())
        if (counts := counts & ~unwritten).any():
            written = got.where(counts, 0), want.where(counts, 0)
            self._fits_of_all.append(fit_of(*written, self._bound) if is_real else None)
        if wrong:
            fit = fit_of(got[is_wrong], want[is_wrong], self._bound) if is_real else None
            self._fits_of_wrong.append(fit)

    def _has_mostly(self, kind: str) -> bool:
        return self._kinds[kind] >= _NEARLY_ALL * self.wrong > 0

    @property
    def error(self) -> float | None:
        error = math.sqrt(self._error_squares / (self._expected_squares or math.nan))
        return error if math.isfinite(error) else None

    @property
    def fit_of_all(self) -> Fit | None:
        return None if self._has_mostly("zero") else _common(self._fits_of_all)

    @property
    def cause(self) -> str:
        kind = next(filter(self._has_mostly, self._kinds), None)
        return kind or str(_common(self._fits_of_wrong) or "wrong")


def _common(fits: list[Fit | None]) -> Fit | None:
    first = fits[0] if fits else None
    return first if first and all(each and first.agrees_with(each) for each in fits) else None
