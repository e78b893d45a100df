"""The right answer in one precision, and how far the reference as written is from it."""

from collections.abc import Iterator
from typing import Any

from harness.engine.checking.differences import Difference
from harness.engine.checking.fills import Magnitudes
from harness.engine.checking.reference import OutputForm, Part, Reference, outputs_in
from harness.engine.checking.ties import Noting
from harness.engine.internals import dense_parts, storage_id
from harness.engine.tensors import map_tensors, tensors_in


class NotWidened(Exception):
    """The reference has constants of a fixed dtype, or the wide tensors do not fit."""


class Expected:
    """Holds the reference's answer, and the reference's own error in each output.

    A task with slices has its answer recomputed, so that is never held whole.

    With `same_decisions`, the wide run decides as the reference did, and a near-tie that it would
    flip is not taken for rounding error. `fills_from` is for each output, if it is known.
    """

    def __init__(
        self,
        reference: Reference,
        wide: bool,
        same_decisions: bool = False,
        fills_from: list[float] | None = None,
    ) -> None:
        self._reference, self.wide, self._same_decisions = reference, wide, same_decisions
        self._kept: Any = None
        self.forms: list[OutputForm] = []
        self.own: list[Difference] = []
        magnitudes: list[Magnitudes] = []
        for part in reference.parts():
            answer = _apart_from(part, reference.answer(part))
            native = outputs_in(answer)
            if not native:
                raise ValueError("the reference returned no tensor")
            if not self.own:
                self.own = [Difference() for _ in native]
                self.forms = [(tuple(each.shape), each.dtype, each.device) for each in native]
                magnitudes = [Magnitudes() for _ in native]
            exact = self._wide_answer(part) if wide else answer
            if [each.shape for each in outputs_in(exact)] != [each.shape for each in native]:
                raise NotWidened
            for index, (got, want) in enumerate(zip(native, outputs_in(exact), strict=True)):
                own, (shape, dtype, device) = self.own[index], self.forms[index]
                if fills_from:
                    own.fills_from = fills_from[index]
                else:
                    magnitudes[index].add(got)
                # Once for the scale, which its errors are then measured against.
                if not own.scale:
                    first = own.blank()
                    first.add(want, want, part.origin)
                    own.scale = first.expected_rms
                own.add(got, want, part.origin)
                own.scale = own.expected_rms
                self.forms[index] = _covering(shape, part.origin, got.shape), dtype, device
            if reference.task.slices is None:
                self._kept = _apart_from(part, exact)
        self.fills_from = fills_from or [each.fills_from for each in magnitudes]

    def parts(self) -> Iterator[tuple[Part, Any]]:
        for part in self._reference.parts():
            if self._reference.task.slices is None:
                yield part, self._kept
            else:
                yield part, self._wide_answer(part) if self.wide else self._reference.answer(part)

    def _wide_answer(self, part: Part) -> Any:
        reference, noting = self._reference, Noting()
        try:
            if self._same_decisions:
                reference.answer(part, decide=noting)
            return reference.answer(
                part, wide=True, decide=noting.again if noting.choices else None
            )
        except Exception as error:
            raise NotWidened from error


def _covering(
    shape: tuple[int, ...], origin: tuple[int, ...], part: tuple[int, ...]
) -> tuple[int, ...]:
    """Returns `shape`, grown to hold a part that begins at `origin`."""
    starts = (*origin, *[0] * len(shape))
    return tuple(max(size, at + n) for size, at, n in zip(shape, starts, part, strict=False))


def _apart_from(part: Part, answer: Any) -> Any:
    """Returns the answer, with copies in place of views of inputs that a call could write to."""
    storages = {storage_id(each) for t in tensors_in(part.inputs) for each in dense_parts(t)}
    return map_tensors(
        lambda each: each.clone() if storage_id(dense_parts(each)[0]) in storages else each, answer
    )
