"""The reference with torch's best call for each of its patterns, and the rest compiled."""

import dataclasses
from collections.abc import Iterator

from harness.engine.graph.patterns.expressions import Mismatch
from harness.engine.graph.rewriting import Rewritten, rewrite
from harness.engine.graph.rewriting.choices import Choice, field_for, first_choice, options_of
from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.cudnn_search import searching
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.recorded import Left, too_wide


def implementations(problem: Problem) -> Iterator[Implementation]:
    """Tries each option of one field of the Choice, and takes a right one on to the next field."""
    recorded, tried = problem.recorded, _Attempts(problem)
    if not recorded.patterns:
        raise NotApplicable(recorded.graph.obstacle or "it has no pattern to rewrite")
    settled = first_choice(problem.device)
    for field in dict.fromkeys(filter(None, map(field_for, recorded.patterns))):
        right = []
        for option in options_of(field, problem.device):
            choice = dataclasses.replace(settled, **{field: option})  # type: ignore[arg-type]
            yield from tried.attempt(option, choice)
            right += [choice] if problem.is_right(f"rewritten.{option}") else []
        settled = right[0] if right else settled
    if not any(map(problem.is_right, tried.names)):
        yield from tried.attempt("products", dataclasses.replace(settled, attention=None))
    if not tried.names:
        raise NotApplicable(tried.why or "its products run in its inputs' precision already")


class _Attempts:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._sources: set[str] = set()
        self.names: list[str] = []
        self.why = ""

    def attempt(self, option: str, choice: Choice) -> Iterator[Implementation]:
        """And then, if that was not right, the same with care."""
        problem, name = self._problem, f"rewritten.{option}"
        recorded = problem.recorded
        for each in (choice, dataclasses.replace(choice, careful=True)):
            try:
                found = rewrite(recorded.graph, recorded.patterns, each, problem.device)
            except Mismatch as why:
                self.why = self.why or str(why)
                return
            self.why = self.why or next(iter(found.left.values()), "")
            is_served = option in found.options or (option == "products" and found.options)
            if is_served and found.program.source not in self._sources:
                self._sources.add(found.program.source)
                self.names.append(name)
                yield self._implementation(name, found)
            if problem.is_right(name):
                return

    def _implementation(self, name: str, found: Rewritten) -> Implementation:
        problem, program = self._problem, found.program
        run = program.function()
        if not program.is_plain:
            run = compiled(name, run).call
        call = problem.recorded.called_with_inputs(run)
        if problem.device.type == "cuda" and "aten.convolution(" in program.source:
            call = searching(call)
        left = Left(found.left, too_wide(program.graph, found.wide))
        return Implementation(
            name,
            call,
            compiled=not program.is_plain,
            source=program.source,
            left=left,
            is_attempt=True,
        )
