"""Finds what a library has for a task, and makes an implementation of it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns import Pattern
from harness.engine.graph.patterns._operation import OperationKernel
from harness.engine.graph.rewriting import Choice, Rewritten, rewrite
from harness.engine.kernels.guessing.guesses import guesses_for
from harness.engine.kernels.guessing.matching import Match, clues_of, first_match
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.libraries import Library, library_named
from harness.engine.kernels.programs import implementation_of
from harness.engine.tensors import tensors_in

# A library whose kernels would replace less of the task's matrix FLOPs than the first, and less of
# its operators' traffic than the second, puts no tier in doubt by being absent.
_NOTABLE_FLOPS, _NOTABLE_BYTES = 0.05, 0.5


@dataclass(frozen=True)
class Offer:
    build: Callable[[], Implementation]  # it imports the library, and may build kernels
    untimed: str | None = None
    is_notable: bool = True  # it serves enough of the task to change its tier


class Offers:
    """What each library has for one task. Finding that out imports no library."""

    def __init__(self, problem: Problem, needs_gradient: bool) -> None:
        self._problem, self._needs_gradient = problem, needs_gradient

    def of(self, name: str) -> Offer:
        """Returns a library's offer. Raises NotApplicable if it has none on this device."""
        library = library_named(name)
        if not library.runs_on(self._problem.device):
            raise NotApplicable("it does not run on this device")
        kinds = families_of(self._problem.recorded.patterns) & library.kernels.keys()
        try:
            if kinds:
                return self._for_patterns(name, library, kinds)
        except Mismatch as why:
            if self._match is None:
                raise NotApplicable(str(why)) from why
        return self._for_the_answer(name, library)

    def unused_by(self, name: str) -> list[str]:
        """Returns the calls that a library has for the task, and that the harness cannot make."""
        library, problem = library_named(name), self._problem
        if self._needs_gradient or not (library.unused and library.runs_on(problem.device)):
            return []
        return library.unused_for(families_of(problem.recorded.patterns))

    def _for_patterns(self, name: str, library: Library, kinds: set[str]) -> Offer:
        """Puts the library's kernels in the place of patterns, anywhere in the task."""
        recorded = self._problem.recorded
        kernels = {kind: library.kernels[kind] for kind in kinds}
        kernels = {k: e for k, e in kernels.items() if e.has_gradient or not self._needs_gradient}
        self._require_gradient(bool(kernels))
        choice = Choice(kernels=kernels)
        written = rewrite(recorded.graph, recorded.patterns, choice, self._problem.device)
        if not written.by_kernel:
            raise Mismatch(next(iter(written.kernel_refusals), "it has no kernel for this task"))
        is_planned = any(each.family == "attention" for each in written.by_kernel)
        untimed = library.untimed if is_planned else ""
        build = functools.partial(self._from_program, name, written)
        return Offer(build, untimed or None, _is_notable(written))

    def _from_program(self, name: str, written: Rewritten) -> Implementation:
        try:
            implementation = implementation_of(name, written.program, self._problem.recorded)
        except Mismatch as why:
            raise why.__cause__ or why from None  # the library's own failure
        calls = dict.fromkeys(filter(None, written.by_kernel.values()))
        return dataclasses.replace(
            implementation,
            call_name=", ".join(calls) or None,
            compiled=False,  # its first call is timed as the library's build
            is_opaque=True,
            # Beside it stands what the harness chose for the other patterns, untried.
            is_attempt=len(written.done) > len(written.by_kernel),
        )

    def _for_the_answer(self, name: str, library: Library) -> Offer:
        """Takes a kernel that gives the whole task's answer."""
        has_any = any(isinstance(each, OperationKernel) for each in library.kernels.values())
        match = self._match if has_any else None
        kernel = library.kernels.get(match.guess.kind) if match else None
        if not (match and isinstance(kernel, OperationKernel)):
            raise NotApplicable("it has no kernel for this task")
        guess = match.guess
        try:
            kernel.require(guess.kind, guess.operands(tensors_in(self._problem.inputs)))
        except Mismatch as why:
            raise NotApplicable(str(why)) from why
        self._require_gradient(kernel.has_gradient)
        implementation = Implementation(
            name,
            match.calling(kernel.call),
            call_name=guess.name,
            is_attempt=guess.is_random,
            is_opaque=True,
            is_guess=True,
        )
        return Offer(lambda: implementation)

    def _require_gradient(self, has_gradient: bool) -> None:
        if self._needs_gradient and not has_gradient:
            raise NotApplicable("it has no backward pass of its own for this")

    @functools.cached_property
    def _match(self) -> Match | None:
        problem, forms = self._problem, self._problem.forms()
        tried = guesses_for(clues_of(problem.recorded.graph, problem.inputs, forms))
        return first_match(tried, problem.inputs, forms, problem.accepts)


def families_of(patterns: list[Pattern]) -> set[str]:
    """Returns the families of the patterns, and of their parts."""
    return {e for pattern in patterns for e in (pattern.family, *families_of(pattern.parts))}


def _is_notable(written: Rewritten) -> bool:
    every = written.program.graph.steps
    served = [step for pattern in written.by_kernel for step in pattern.steps]
    if flops := sum(step.matrix_flops for step in every):
        return sum(step.matrix_flops for step in served) >= _NOTABLE_FLOPS * flops
    moved = sum(step.moved_bytes for step in every)
    return sum(step.moved_bytes for step in served) >= _NOTABLE_BYTES * moved
