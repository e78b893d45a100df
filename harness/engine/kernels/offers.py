"""Finds what a library has for a task, and makes an implementation of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from harness.engine.graph.obstacles import reason_of
from harness.engine.graph.rewriting import BY_LIBRARY, Rewritten, rewrite
from harness.engine.graph.rewriting.choices import families_in, first_choice
from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.guessing.matching import Match, clues_of, first_match
from harness.engine.kernels.guessing.operations import possible_operations
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.libraries import Library, library_named
from harness.engine.tensors import tensors_in


@dataclass(frozen=True)
class Offer:
    build: Callable[[], Implementation]  # it imports the library, and may build kernels
    untimed: str | None = None


class Offers:
    """It imports no library."""

    def __init__(self, problem: Problem, needs_gradient: bool) -> None:
        self._problem, self._needs_gradient = problem, needs_gradient

    def of(self, name: str) -> Offer:
        """Raises NotApplicable if the library has nothing for this task on this device."""
        library = library_named(name)
        if not library.runs_on(self._problem.device):
            raise NotApplicable("it does not run on this device")
        if library.attention and "attention" in families_in(self._problem.recorded.patterns):
            self._require_gradient(library.attention.has_gradient)
            build = functools.partial(self._from_program, name, self._rewritten(library))
            return Offer(build, library.untimed or None)
        match = self._match if library.kernels else None
        kernel = library.kernels.get(match.operation.kind) if match else None
        if not (match and kernel):
            raise NotApplicable("it has no kernel for this task")
        operation = match.operation
        operands = operation.operands(tensors_in(self._problem.inputs))
        if operands[0].dtype not in kernel.dtypes or not kernel.fits(*operands):
            raise NotApplicable(f"its {operation.kind} does not take these sizes or dtypes")
        self._require_gradient(kernel.has_gradient)
        found = Implementation(
            name,
            match.calling(kernel.call),
            found=operation.name,
            is_attempt=operation.is_random,
            is_opaque=True,
        )
        return Offer(lambda: found)

    def _require_gradient(self, has_gradient: bool) -> None:
        if self._needs_gradient and not has_gradient:
            raise NotApplicable("it has no backward pass of its own for this")

    @functools.cached_property
    def _match(self) -> Match | None:
        problem, forms = self._problem, self._problem.forms()
        tried = possible_operations(clues_of(problem.recorded.graph, problem.inputs, forms))
        return first_match(tried, problem.inputs, forms, problem.accepts)

    def _rewritten(self, library: Library) -> Rewritten:
        recorded, device = self._problem.recorded, self._problem.device
        choice = first_choice(device)
        try:
            found = rewrite(recorded.graph, recorded.patterns, choice, device, library.attention)
        except Exception as error:
            raise NotApplicable(reason_of(error)) from error
        if BY_LIBRARY not in found.options:
            raise NotApplicable("it has no kernel for this attention")
        return found

    def _from_program(self, name: str, found: Rewritten) -> Implementation:
        run = found.program.function()
        if not found.program.is_plain:
            run = compiled(name, run).call
        call = self._problem.recorded.called_with_inputs(run)
        return Implementation(name, call, source=found.program.source, is_opaque=True)
