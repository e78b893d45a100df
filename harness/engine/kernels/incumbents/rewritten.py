"""The reference with torch's best call for each of its patterns, and the rest compiled."""

import dataclasses
from collections.abc import Iterator

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns import with_options
from harness.engine.graph.patterns.product import NARROW
from harness.engine.graph.rewriting import Choice, Rewritten, Unwritten, families_in, rewrite
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.programs import implementation_of
from harness.engine.kernels.recorded import Shortfall, too_wide


def implementations(problem: Problem) -> Iterator[Implementation]:
    """Tries each option of one family of patterns, and takes a right one on to the next family."""
    recorded, tried = problem.recorded, _Attempts(problem)
    if not any(with_options(recorded.patterns, problem.device)):
        raise NotApplicable(recorded.graph.obstacle or "it has no pattern to rewrite")
    settled = Choice()
    for family, options in families_in(recorded.patterns, problem.device).items():
        for option in options:
            yield from tried.attempt(option, settled.taking(family, option))
        if right := [each for each in options if problem.is_right(f"rewritten.{each}")]:
            settled = settled.taking(family, right[0])
    if not any(map(problem.is_right, tried.names)):
        yield from tried.attempt(NARROW, Choice(only_products=True))
    if not tried.names:
        raise NotApplicable(tried.why or "its products run in its inputs' precision already")


class _Attempts:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._sources: set[str] = set()
        self.names: list[str] = []
        self.why = ""
        self._unwritten: dict[str, Unwritten] = {}  # the first obstacle of each kind of pattern

    def attempt(self, option: str, choice: Choice) -> Iterator[Implementation]:
        """Yields the option. If its answer is wrong, tries again with fp32 intermediates."""
        problem, name = self._problem, f"rewritten.{option}"
        recorded = problem.recorded
        for each in (choice, dataclasses.replace(choice, in_fp32=True)):
            try:
                written = rewrite(recorded.graph, recorded.patterns, each, problem.device)
                self.why = self.why or next((e.why for e in written.unwritten.values()), "")
                self._unwritten = written.unwritten | self._unwritten
                is_new = option in written.options and written.program.source not in self._sources
                implementation = self._implementation(name, written) if is_new else None
            except Mismatch as why:
                self.why = self.why or str(why)
                return
            if implementation:
                self._sources.add(written.program.source)
                self.names.append(name)
                yield implementation
            if problem.is_right(name):
                return

    def _implementation(self, name: str, written: Rewritten) -> Implementation:
        unwritten = {kind: self._unwritten[kind] for kind in written.unwritten}
        return dataclasses.replace(
            implementation_of(name, written.program, self._problem.recorded),
            shortfall=Shortfall(unwritten, too_wide(written.program.graph, written.wide)),
            is_attempt=True,
        )
