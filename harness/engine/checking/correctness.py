"""Decides whether an answer is right.

The default bound tests the whole of each output (relative L2 error) and its worst element. It
follows the dtype, and widens where the reference's own rounding error is larger. An answer
outside it may still be one that near-ties allow, or be random.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.core.request import Tolerance
from harness.engine.checking.bounds import (
    TOLERATED,
    Bound,
    gradient_scale,
    rounding_error,
    usual_bound,
)
from harness.engine.checking.differences import Difference, paired_pieces, pieces_of
from harness.engine.checking.draws import Draws, secret_seed
from harness.engine.checking.expected import Expected, NotWidened
from harness.engine.checking.inputs import SeededInputs
from harness.engine.checking.reference import Part, Reference, outputs_in
from harness.engine.checking.spoiling import Spoil, has_nan, spoils_for, why_not_finite
from harness.engine.checking.ties import nearest_answer
from harness.engine.tasks.task import Task
from harness.engine.tensors import map_tensors, torch_dtype

# A reference that moves further than this on wider inputs means something else on them.
_CHANGED_MEANING = 0.1
_TRIES_AT_RANDOMNESS = 16


@dataclass(frozen=True)
class Finding:
    error: float | None  # the largest relative L2 error of an output
    complaint: str | None = None
    is_sure: bool = True  # or else the reference is too inexact to tell

    @property
    def status(self) -> str:
        return "ok" if not self.complaint else "wrong" if self.is_sure else "unchecked"


class Oracle:
    def __init__(
        self, task: Task, inputs: SeededInputs, dtype: str, tolerance: Tolerance, tf32: bool
    ) -> None:
        self._task, self._reference = task, Reference(task, inputs)
        self._dtype, self._tf32 = torch_dtype(dtype), tf32
        self._tolerance = tolerance if tolerance.has_bounds else None
        self._expected = self._study()
        self.forms = self._expected.forms
        self._bounds = self._widened_bounds(self._expected)
        # Where the reference is too inexact to set a bound, an answer must be near one of the two.
        self._other: Expected | None = None
        if self._is_loose(self._expected):
            self._other = self._expected
            self._expected = self._with_fills(Expected(self._reference, wide=False))
            self._bounds = self._usual_bounds(self._expected)
        if self._tolerance:
            self._bounds = [TOLERATED] * len(self.forms)

    def check(self, answer: Any, ignored: Collection[int] = ()) -> Finding:
        """Checks one answer against the reference's.

        The values of the outputs at the positions `ignored` do not count.
        """
        outputs = outputs_in(answer)
        if complaint := self.wrong_form(outputs):
            return Finding(None, complaint)
        if self._task.check:
            return self._custom_check(answer)
        bounds = [
            Bound(math.inf, math.inf) if index in ignored else bound
            for index, bound in enumerate(self._bounds)
        ]
        finding = self._compare(outputs, self._expected, bounds)
        if not finding.complaint and self._other and _own_error(self._other) <= _CHANGED_MEANING:
            return Finding(self._compare(outputs, self._other, bounds).error)
        if not finding.complaint or self.is_random:
            return finding
        with contextlib.suppress(torch.OutOfMemoryError):
            tied = self._compare(outputs, self._expected, bounds, allows_ties=True)
            finding = (
                tied if not tied.complaint or (tied.error or 0) < (finding.error or 0) else finding
            )
        if finding.complaint and self._other:
            return self._against_the_wide(outputs, self._other) or finding
        return finding

    def finding_for(self, answer: Callable[[int | None], Any]) -> Finding:
        """Checks a function's answer and, if the task is random, its distribution.

        `answer` is given a seed for torch, or None for the usual one.
        """
        finding = self.check(answer(None))
        if not (finding.complaint and self.is_random):
            return finding
        draws = self._thorough_draws
        steady = self.check(answer(None), ignored=draws.random)
        return Finding(None, steady.complaint or draws.complaint(lambda s: outputs_in(answer(s))))

    @functools.cached_property
    def _thorough_draws(self) -> Draws:
        return self.draws(is_thorough=True)

    def is_near(self, answer: Any) -> bool:
        """Says whether the answer passes as it is, with no allowance for ties or chance."""
        outputs = outputs_in(answer)
        if self.wrong_form(outputs):
            return False
        if self._task.check:
            return not self._custom_check(answer).complaint
        return not self._compare(outputs, self._expected, self._bounds).complaint

    def first_wrong(self, outputs: list[torch.Tensor]) -> int | None:
        """Returns the position of the first output whose values are outside their bound."""
        if self.wrong_form(outputs) or self._task.check or self.is_random:
            return None
        every = range(len(outputs))
        return next((i for i in every if self.check(outputs, set(every) - {i}).complaint), None)

    def l2_bound(self, index: int) -> float:
        return self._bounds[index].l2

    def misfits(
        self, outputs: list[torch.Tensor], index: int
    ) -> Iterator[tuple[tuple[slice, ...], torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Yields one output in pieces: their place, values, expected values and wrong elements."""
        difference, worst = self._blank(self._expected)[index], self._bounds[index].worst
        for part, answer in self._expected.parts():
            whole = outputs[index][part.index]
            origin = (*part.origin, *[0] * whole.dim())[: whole.dim()]
            for got, want, at in paired_pieces(whole, outputs_in(answer)[index], origin):
                place = tuple(slice(a, a + size) for a, size in zip(at, got.shape, strict=True))
                yield place, got, want, difference.ratios(got, want) > worst

    @property
    def is_accurate(self) -> bool:
        """Says whether the reference is exact enough to set a bound, and free of NaN."""
        outputs = (each for _, answer in self._expected.parts() for each in outputs_in(answer))
        return not (self._other or any(map(has_nan, outputs)))

    def answer(self) -> list[torch.Tensor]:
        """Returns the reference's whole outputs, as it is written."""
        return self._reference.drawn(None, self.forms)

    @property
    def own_error(self) -> float:
        """Returns the reference's relative L2 error against itself on wider inputs."""
        return _own_error(self._other or self._expected)

    @functools.cached_property
    def is_random(self) -> bool:
        """Says whether the reference's answer depends on torch's random numbers.

        A task with its own check counts as not random, since that check has the last word.
        """
        if self._task.check or not self._reference.uses_random_numbers():
            return False
        draws = (
            self._reference.drawn(secret_seed(), self.forms) for _ in range(_TRIES_AT_RANDOMNESS)
        )
        return not all(map(self.is_near, draws))

    def draws(self, is_thorough: bool) -> Draws:
        reference = functools.partial(self._reference.drawn, forms=self.forms)
        return Draws(reference, self._usual_bounds(self._expected), is_thorough)

    @functools.cached_property
    def blind_spot(self) -> str | None:
        """Returns why passing the check would say nothing about a kernel, if that is so."""
        _, expected = next(self._expected.parts())
        if why := why_not_finite(outputs_in(expected)):
            return why
        # The user's own bounds stand, unless they pass anything at all.
        is_users = self._tolerance or self._task.check
        return next(iter(self._passed(only_zeros=bool(is_users))), None)

    @property
    def warnings(self) -> list[str]:
        reasons = [self.blind_spot] if self.blind_spot else []
        if not reasons and (self._tolerance or self._task.check):
            reasons = self._passed(only_zeros=False)[:1]
        return [f"{each[0].upper()}{each[1:]}." for each in reasons]

    def wrong_form(self, outputs: list[torch.Tensor]) -> str | None:
        if len(outputs) != len(self.forms):
            return f"it returned {len(outputs)} outputs, expected {len(self.forms)}"
        for index, (output, form) in enumerate(zip(outputs, self.forms, strict=True)):
            actual = tuple(output.shape), output.dtype, output.device
            for what, got, want in zip(("shape", "dtype", "device"), actual, form, strict=True):
                if got != want:
                    return f"output {index} has {what} {got}, expected {want}"
        return None

    def _study(self) -> Expected:
        """Computes the expected answer, in the plainest way that the reference's error allows."""
        reference = self._reference
        try:
            if self._task.check:
                raise NotWidened
            expected = self._with_fills(Expected(reference, wide=True))
        except NotWidened:
            return self._with_fills(Expected(reference, wide=False))
        if not all(map(Bound.holds_for, self._usual_bounds(expected), expected.own)):
            with contextlib.suppress(NotWidened):
                expected = Expected(reference, True, True, [own.fills_from for own in expected.own])
        if self._is_loose(expected) and any(map(math.isfinite, expected.fills_from)):
            # What lies below the fills may be rounding noise, as in the spectrum of a pure tone.
            unsplit = Expected(reference, True, False, [math.inf] * len(expected.own))
            return expected if self._is_loose(unsplit) else unsplit
        return expected

    def _with_fills(self, expected: Expected) -> Expected:
        if not any(map(math.isfinite, expected.fills_from)):
            return expected
        return Expected(self._reference, expected.wide, fills_from=expected.fills_from)

    def _usual_bounds(self, expected: Expected) -> list[Bound]:
        return [usual_bound(dtype, self._dtype, self._tf32) for _, dtype, _ in expected.forms]

    def _widened_bounds(self, expected: Expected) -> list[Bound]:
        return list(map(Bound.widened_by, self._usual_bounds(expected), expected.own))

    def _is_loose(self, expected: Expected) -> bool:
        widened, usual = self._widened_bounds(expected), self._usual_bounds(expected)
        return any(map(Bound.is_too_loose_for, widened, usual))

    def _blank(self, expected: Expected) -> list[Difference]:
        scale_of = gradient_scale if self._task.passes else lambda own: own.scale
        return [Difference(scale_of(own), self._tolerance, own.fills_from) for own in expected.own]

    def _compare(
        self,
        outputs: list[torch.Tensor],
        expected: Expected,
        bounds: list[Bound],
        allows_ties: bool = False,
    ) -> Finding:
        differences = self._blank(expected)
        for part, answer in expected.parts():
            given, wanted = [each[part.index] for each in outputs], outputs_in(answer)
            if allows_ties:
                wanted = self._nearest(part, given, wanted, bounds)
            for difference, got, want in zip(differences, given, wanted, strict=True):
                difference.add(got, want, part.origin)
            if allows_ties and any(
                d.worst > b.worst for d, b in zip(differences, bounds, strict=True)
            ):
                break
        error = max(difference.relative_l2 for difference in differences)
        complaints = map(_complaint, range(len(bounds)), differences, bounds)
        return Finding(
            error if math.isfinite(error) else None, next(filter(None, complaints), None)
        )

    def _nearest(
        self, part: Part, given: list[torch.Tensor], wanted: list[torch.Tensor], bounds: list[Bound]
    ) -> list[torch.Tensor]:
        def misfits(answer: list[torch.Tensor]) -> list[torch.Tensor]:
            too_far = []
            for own, got, want, bound in zip(
                self._blank(self._expected), given, answer, bounds, strict=True
            ):
                ratios = own.ratios(got, want)
                too_far.append(ratios > (bound.worst if own.relative_l2 <= bound.l2 else bound.l2))
            return too_far

        def run(decide: Any) -> list[torch.Tensor]:
            return outputs_in(self._reference.answer(part, self._expected.wide, decide))

        if not any(each.any() for each in misfits(wanted)):
            return wanted
        return (
            nearest_answer(run, given, rounding_error(self._dtype, self._tf32), misfits) or wanted
        )

    def _against_the_wide(self, outputs: list[torch.Tensor], wide: Expected) -> Finding | None:
        finding = self._compare(outputs, wide, self._bounds)
        if not finding.complaint:
            return finding
        own = _own_error(wide)
        is_exact = not all(bound.l2 for bound in self._bounds)
        if own > _CHANGED_MEANING or self._tolerance or is_exact:
            return None
        if self._compare(outputs, wide, self._widened_bounds(wide)).complaint:
            return None
        why = f"the reference's own rounding error ({own:.2g}) could hide a wrong answer"
        return Finding(finding.error, why, is_sure=False)

    def _custom_check(self, answer: Any) -> Finding:
        for part, expected in self._expected.parts():
            outputs = map_tensors(operator.itemgetter(part.index), answer)
            if complaint := self._ask_the_task(outputs, expected, part):
                return Finding(None, complaint)
        return Finding(None)

    def _ask_the_task(self, outputs: Any, expected: Any, part: Part) -> str | None:
        assert self._task.check
        try:
            said = self._task.check(outputs, expected, part.inputs)
        except AssertionError as error:
            said = str(error) or False
        if isinstance(said, str) or (said is not None and not said):
            return said or "the task's check rejected it"
        return None

    def _passed(self, only_zeros: bool) -> list[str]:
        """Says which plainly wrong answers the check would pass, on the start of the outputs."""
        part, expected = next(self._expected.parts())
        by = "check.rtol and check.atol" if self._tolerance else "the default bounds"
        if self._task.check:
            by = "the task's check"
        else:
            expected = [next(pieces_of(each)) for each in outputs_in(expected)]
        spoils = spoils_for(outputs_in(expected))[: 1 if only_zeros else None]
        passed = (each for each in spoils if self._passes(each, part, expected))
        return [f"{each.name} would pass {by}" for each in passed]

    def _passes(self, spoil: Spoil, part: Part, expected: Any) -> bool:
        if self._task.check:
            try:
                return not self._ask_the_task(map_tensors(spoil.apply, expected), expected, part)
            except Exception:  # it did not accept it
                return False
        # By each row's own scale, since the start of an output need not be typical of it.
        differences = [Difference(0, self._tolerance, own.fills_from) for own in self._expected.own]
        for difference, want, form in zip(differences, expected, self.forms, strict=True):
            difference.add(spoil.apply(want).to(form[1]), want, part.origin)
        return all(map(Bound.holds_for, self._bounds, differences))


def _own_error(expected: Expected) -> float:
    return max(each.relative_l2 for each in expected.own)


def _complaint(index: int, difference: Difference, bound: Bound) -> str | None:
    if bound.holds_for(difference):
        return None
    whole = f"relative L2 error {difference.relative_l2:.2g}"
    whole += f", bound {bound.l2:.2g}" if math.isfinite(bound.l2) else ""
    return f"output {index} has {difference.worst_at} ({whole})"
