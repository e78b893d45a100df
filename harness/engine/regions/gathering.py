"""Moves a pattern's steps next to each other, as far as no result changes by it."""

from collections.abc import Callable

from harness.engine.graph.steps import Graph, Step
from harness.engine.graph.tracing import copied_operand


class Order:
    """The order in which a graph's steps are to run. At first it is the recorded one."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.steps = graph, list(graph.steps)
        self._at = {step: at for at, step in enumerate(self.steps)}

    def gather(self, steps: list[Step], may_join: Callable[[Step], bool]) -> list[Step] | None:
        """Puts whatever lies among these steps before them. Returns them, or None if it cannot.

        A step that only serves them and `may_join` stays among them. A copy that others read too
        does not count as one of them.
        """
        own = {steps[-1], *(step for step in steps if not self._is_shared_copy(step, steps))}
        first, last = (extreme(map(self._at.__getitem__, own)) for extreme in (min, max))
        between = self.steps[first : last + 1]
        for step in reversed(between):
            if may_join(step) and (readers := self._readers_of(step)) and readers <= own:
                own.add(step)
        read, written = set[object](), set[object]()
        for step in between:
            reads, writes = ({e.buffer for e in views} for views in (step.operands, step.writes))
            if step in own:
                read, written = read | reads, written | writes
            elif written & (reads | writes) or read & writes:
                return None
        self.steps[first : last + 1] = sorted(between, key=own.__contains__)
        self._at |= {self.steps[at]: at for at in range(first, last + 1)}
        return [step for step in between if step in own]

    def _is_shared_copy(self, step: Step, steps: list[Step]) -> bool:
        return copied_operand(step) is not None and bool(self._readers_of(step) - set(steps))

    def _readers_of(self, step: Step) -> set[Step]:
        readers = (each for view in step.writes for each in self._graph.readers_of(view))
        return {each for each in readers if not each.is_backward}
