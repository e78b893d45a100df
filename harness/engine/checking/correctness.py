"""Decides whether an answer is right.

The default bound tests the whole of each output (relative L2 error) and its worst element. It
follows the dtype, and widens where the reference's own rounding error is larger.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.core.request import Tolerance
from harness.engine.checking.differences import Difference
from harness.engine.checking.inputs import SeededInputs
from harness.engine.checking.reference import Part, outputs_in, parts_of, widened
from harness.engine.internals import dense_parts, storage_id
from harness.engine.tasks.task import Task
from harness.engine.tensors import map_tensors, tensors_in, torch_dtype

# Bounds on the relative L2 error. For the narrow types this is the machine epsilon, about four
# times the error of rounding once. The wide ones must also cover long sums in any order.
_L2_BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5}
_TF32_BOUND = torch.finfo(torch.float16).eps
# The worst of a billion elements lies a few times further out than the typical one.
_WORST_OVER_L2 = 4
_OVER_OWN_ERROR = 3
# A reference that moves further than this on wider inputs means something else on them.
_CHANGED_MEANING = 0.1


@dataclass(frozen=True)
class Finding:
    error: float | None  # the largest relative L2 error of an output
    complaint: str | None = None


class Oracle:
    """Knows the right answer. A task with slices has it recomputed, so it is never held whole."""

    def __init__(
        self, task: Task, inputs: SeededInputs, dtype: str, tolerance: Tolerance, tf32: bool
    ) -> None:
        self._task, self._inputs, self._tf32 = task, inputs, tf32
        self._dtype = torch_dtype(dtype)
        self._tolerance = tolerance if tolerance != Tolerance() else None
        self._kept: Any = None
        self._widens = task.check is None
        self.warnings: list[str] = []
        own = self._study()
        if self._widens and any(each.relative_l2 > _CHANGED_MEANING for each in own):
            self._widens, self._kept = False, None
            own = self._study()
        self._own = own
        if self._tolerance and task.check is None and self._zeros_pass():
            self.warnings.append("An output of all zeros would pass check.rtol and check.atol.")

    def check(self, answer: Any) -> Finding:
        outputs = outputs_in(answer)
        if complaint := self._wrong_form(outputs):
            return Finding(None, complaint)
        if self._task.check:
            return self._custom_check(answer)
        differences = [Difference(own.scale, self._tolerance) for own in self._own]
        for part, expected in self._expected():
            for difference, got, want in zip(
                differences, outputs, outputs_in(expected), strict=True
            ):
                difference.add(got[part.index], want, part.origin)
        error = max(difference.relative_l2 for difference in differences)
        complaints = (self._complaint(*each) for each in enumerate(differences))
        return Finding(
            error if math.isfinite(error) else None, next(filter(None, complaints), None)
        )

    def _study(self) -> list[Difference]:
        """Learns the outputs' form and scale, and how far the reference is from exact."""
        own: list[Difference] = []
        for part in parts_of(self._task, self._inputs.fresh()):
            answer = self._task.reference(*part.inputs)
            native = outputs_in(answer)
            if not native:
                raise ValueError("the reference returned no tensor")
            if not own:
                own = [Difference() for _ in native]
                self.forms = [(tuple(each.shape), each.dtype, each.device) for each in native]
            exact = self._wide_answer(part) if self._widens else answer
            if exact is None:
                self._widens = False
                return self._study()
            for index, (got, want) in enumerate(zip(native, outputs_in(exact), strict=True)):
                own[index].add(got, want, part.origin)
                own[index].scale = own[index].expected_rms
                shape, dtype, device = self.forms[index]
                self.forms[index] = _covering(shape, part.origin, got.shape), dtype, device
            if self._task.slices is None:
                self._kept = _apart_from(part, exact)
        return own

    def _wide_answer(self, part: Part) -> Any:
        inputs = part.inputs if self._task.slices else self._inputs.fresh()
        try:
            return self._task.reference(*widened(inputs))
        except Exception:  # it has constants of a fixed dtype, or the wide tensors do not fit
            return None

    def _expected(self) -> Iterator[tuple[Part, Any]]:
        for part in parts_of(self._task, self._inputs.fresh()):
            if self._task.slices is None:
                yield part, self._kept
            else:
                yield (
                    part,
                    self._task.reference(*(widened(part.inputs) if self._widens else part.inputs)),
                )

    def _wrong_form(self, outputs: list[torch.Tensor]) -> str | None:
        if len(outputs) != len(self.forms):
            return f"it returned {len(outputs)} outputs, expected {len(self.forms)}"
        for index, (output, form) in enumerate(zip(outputs, self.forms, strict=True)):
            found = tuple(output.shape), output.dtype, output.device
            for what, got, want in zip(("shape", "dtype", "device"), found, form, strict=True):
                if got != want:
                    return f"output {index} has {what} {got}, expected {want}"
        return None

    def _complaint(self, index: int, difference: Difference) -> str | None:
        l2_bound, worst_bound = math.inf, 1.0
        if not self._tolerance:
            own, usual = self._own[index], self._usual_bound(self.forms[index][1])
            l2_bound = max(usual, _OVER_OWN_ERROR * own.relative_l2)
            worst_bound = _WORST_OVER_L2 * l2_bound
            if math.isfinite(own.worst):
                worst_bound = max(worst_bound, _OVER_OWN_ERROR * own.worst)
        if difference.worst <= worst_bound and difference.relative_l2 <= l2_bound:
            return None
        whole = f"relative L2 error {difference.relative_l2:.2g}"
        whole += "" if self._tolerance else f", bound {l2_bound:.2g}"
        return f"output {index} has {difference.worst_at} ({whole})"

    def _usual_bound(self, output: torch.dtype) -> float:
        if not (output.is_floating_point or output.is_complex):
            return 0.0
        # An fp32 output of bf16 inputs may pass through bf16. Eight-bit inputs are only storage.
        dtypes = [output.to_real(), *([self._dtype] if self._dtype.itemsize > 1 else [])]
        bound = max(_L2_BOUNDS.get(each) or torch.finfo(each).eps for each in dtypes)
        return max(bound, _TF32_BOUND) if self._tf32 else bound

    def _custom_check(self, answer: Any) -> Finding:
        assert self._task.check
        for part, expected in self._expected():
            outputs = map_tensors(operator.itemgetter(part.index), answer)
            try:
                said = self._task.check(outputs, expected, part.inputs)
            except AssertionError as error:
                said = str(error) or False
            if isinstance(said, str) or (said is not None and not said):
                return Finding(None, said or "the task's check rejected it")
        return Finding(None)

    def _zeros_pass(self) -> bool:
        zeros = [
            torch.zeros((), dtype=dtype, device=device).expand(shape)
            for shape, dtype, device in self.forms
        ]
        return self.check(zeros).complaint is None


def _covering(
    shape: tuple[int, ...], origin: tuple[int, ...], part: tuple[int, ...]
) -> tuple[int, ...]:
    """`shape`, grown to hold a part that begins at `origin`."""
    starts = (*origin, *[0] * len(shape))
    return tuple(max(size, at + n) for size, at, n in zip(shape, starts, part, strict=False))


def _apart_from(part: Part, answer: Any) -> Any:
    """The answer, copied where it is a view of an input that a later call could write to."""
    storages = {storage_id(each) for t in tensors_in(part.inputs) for each in dense_parts(t)}
    return map_tensors(
        lambda each: each.clone() if storage_id(dense_parts(each)[0]) in storages else each, answer
    )
