"""The reference with torch's best call for each of its patterns, and the rest compiled."""

import dataclasses
from collections.abc import Iterator

from harness.engine.graph.obstacles import reason_of
from harness.engine.graph.rewriting import NARROW, Rewritten, rewrite
from harness.engine.graph.rewriting.choices import Choice, families_in, first_choice, options_of
from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.cudnn_search import searching
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.recorded import Left, too_wide


def implementations(problem: Problem) -> Iterator[Implementation]:
    """Tries each option of one family of patterns, and takes a right one on to the next family."""
    recorded, tried = problem.recorded, _Attempts(problem)
    if not recorded.patterns:
        raise NotApplicable(recorded.graph.obstacle or "it has no pattern to rewrite")
    settled = first_choice(problem.device)
    for family in families_in(recorded.patterns):
        options = options_of(family, problem.device)
        for option in options:
            yield from tried.attempt(option, settled.taking(family, option))
        if right := [each for each in options if problem.is_right(f"rewritten.{each}")]:
            settled = settled.taking(family, right[0])
    if not any(map(problem.is_right, tried.names)):
        yield from tried.attempt(NARROW, Choice({}))
    if not tried.names:
        raise NotApplicable(tried.why or "its products run in its inputs' precision already")


class _Attempts:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._sources: set[str] = set()
        self.names: list[str] = []
        self.why = ""
        self._obstacles: dict[str, str] = {}  # the first that each kind of pattern met

    def attempt(self, option: str, choice: Choice) -> Iterator[Implementation]:
        """And then, if that was not right, the same with care."""
        problem, name = self._problem, f"rewritten.{option}"
        recorded = problem.recorded
        for each in (choice, dataclasses.replace(choice, careful=True)):
            try:
                found = rewrite(recorded.graph, recorded.patterns, each, problem.device)
                self.why = self.why or next(iter(found.left.values()), "")
                self._obstacles = found.left | self._obstacles
                is_new = option in found.options and found.program.source not in self._sources
                implementation = self._implementation(name, found) if is_new else None
            except Exception as error:
                self.why = self.why or reason_of(error)
                return
            if implementation:
                self._sources.add(found.program.source)
                self.names.append(name)
                yield implementation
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
        reasons = {kind: self._obstacles[kind] for kind in found.left}
        left = Left(reasons, too_wide(program.graph, found.wide))
        return Implementation(
            name,
            call,
            compiled=not program.is_plain,
            source=program.source,
            left=left,
            is_attempt=True,
        )
