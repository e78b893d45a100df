"""Runs a task's reference to see whether a kernel could pass without doing its work."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from harness.core.request import Tolerance
from harness.core.spec import Spec
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.differences import pieces_of
from harness.engine.checking.inputs import SeededInputs, states_of
from harness.engine.checking.reference import outputs_in, parts_of
from harness.engine.checking.unread import unread_inputs
from harness.engine.internals import tree_map_only
from harness.engine.quality.branches import hidden_branch
from harness.engine.quality.reductions import reducible_work
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, data_in, models_in

# An output this much larger than the exact one is only rounding error.
_NOISE = 10
# Each takes a run of the reference.
_MOST_SWAPPED = 8


def flaws_of(task: Task, spec: Spec, device: torch.device) -> dict[str, str]:
    """Returns a description of each flaw, by its name. A task with slices is tried on its first."""
    trial = _Trial(task, spec, device)
    if not_finite := trial.not_finite():
        return {"not_finite": not_finite}
    flaws = {"constant": trial.constant()}
    # A slice's inputs may be ones that were picked out already.
    if not (flaws["constant"] or task.slices):
        flaws |= {"identity": trial.identity(), "unused_input": trial.unused_input()}
    # Not every reference can run while its operators are watched.
    with contextlib.suppress(Exception):
        flaws["one_sided"] = hidden_branch(task.reference, trial.inputs)
    with contextlib.suppress(Exception):
        flaws["reducible"] = reducible_work(task.reference, trial.inputs())
    return {name: why for name, why in flaws.items() if why}


class _Trial:
    def __init__(self, task: Task, spec: Spec, device: torch.device) -> None:
        def first_part(**arguments: Any) -> Inputs:
            made = task.make_inputs(**arguments)
            return next(
                parts_of(task, tuple(made) if isinstance(made, tuple | list) else (made,))
            ).inputs

        self._task = dataclasses.replace(task, make_inputs=first_part, slices=None, check=None)
        later = dataclasses.replace(spec.request, seed=(spec.request.seed + 1) % 2**63)
        self._seeded = SeededInputs(self._task, spec, device)
        self._others = SeededInputs(self._task, dataclasses.replace(spec, request=later), device)
        self.inputs: Callable[[], Inputs] = self._seeded.fresh
        tf32 = "tf32" in spec.reference_work.matrix_flops
        self._oracle = Oracle(self._task, self._seeded, spec.dtype, Tolerance(), tf32)

    def not_finite(self) -> str | None:
        """Describes an output that holds NaN or infinity, if there is one.

        Minus infinity beside other values is a mask's, and is allowed.
        """
        for index, output in enumerate(outputs_in(self._task.reference(*self.inputs()))):
            bad = finite = 0
            for piece in pieces_of(output.detach()) if output.is_floating_point() else ():
                values = piece.float() if piece.itemsize == 1 else piece
                bad += int((values.isnan() | values.isposinf()).sum())
                finite += int(values.isfinite().sum())
            if bad or (output.is_floating_point() and output.numel() and not finite):
                return f"{1 - finite / output.numel():.1%} of output {index} is NaN or infinite"
        return None

    def constant(self) -> str | None:
        count = len(data_in(self.inputs()))
        if self._oracle.own_error > _NOISE:
            return "its output is zero but for rounding error"
        if not any(map(self._differs, range(count))):
            return None if self._oracle.is_random else "its inputs are the same for every seed"
        if self._ignores(set(range(count))):
            return "the answer for one seed's inputs passes for another's"
        return None

    def identity(self) -> str | None:
        if len(self._oracle.forms) > 1:
            return None
        [(shape, dtype, _)] = self._oracle.forms
        for index, given in enumerate(data_in(self.inputs())):
            if tuple(given.shape) == shape and self._oracle.is_near(given.to(dtype)):
                return f"input tensor {index} passes for the output"
        return None

    def unused_input(self) -> str | None:
        unused, tensors = unread_inputs(self._task, self.inputs()), data_in(self.inputs())
        # Indices may be valid only together.
        values = [index for index, each in enumerate(tensors) if each.is_floating_point()]
        for index in values[:_MOST_SWAPPED] if len(tensors) > 1 else ():
            if index not in unused and self._differs(index) and self._ignores({index}):
                unused.add(index)
        inputs = self.inputs()
        before = states_of(data_in(inputs))
        self._task.reference(*inputs)
        # One that the reference writes to is where the answer goes.
        unused = {index for index in unused if before[index] == states_of(data_in(inputs))[index]}
        which = ", ".join(map(str, sorted(unused)))
        return f"the output does not depend on input tensor {which}" if unused else None

    def _differs(self, index: int) -> bool:
        one, other = (data_in(each.fresh())[index] for each in (self._seeded, self._others))
        if one.itemsize == 1:
            one, other = one.view(torch.uint8), other.view(torch.uint8)
        return not torch.equal(one, other)

    def _ignores(self, swapped: set[int]) -> bool:
        """Says whether the answer stands when these inputs are another seed's. A model stays."""
        others, own = data_in(self._others.fresh()), self.inputs()
        if len(swapped) == len(others):
            models = iter(models_in(own))
            inputs = tree_map_only(
                torch.nn.Module, lambda _: next(models), self._others.fresh(self._seeded.seed)
            )
        elif all(others[i].shape == data_in(own)[i].shape for i in swapped):
            tensors = (others[i] if i in swapped else each for i, each in enumerate(data_in(own)))
            inputs = tree_map_only(torch.Tensor, lambda _: next(tensors), own)
        else:
            return False
        return self._oracle.is_near(self._task.reference(*inputs))
