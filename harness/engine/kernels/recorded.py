"""A trial's one recording of the reference, and what an implementation leaves of its patterns."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.obstacles import Cause, Obstacle
from harness.engine.graph.patterns import Pattern, find_patterns
from harness.engine.graph.products import is_wide
from harness.engine.graph.recording import record
from harness.engine.graph.rewriting import Unwritten
from harness.engine.graph.steps import Graph, Step
from harness.engine.internals import tree_structure, tree_unflatten
from harness.engine.placing import placed_on
from harness.engine.tensors import Inputs, map_tensors, tensors_in
from harness.system.errors import explain

# Products with less of the task's matrix FLOPs than this, such as a router's, put no tier in doubt.
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Shortfall:
    """What an implementation does in a slower way than torch's best."""

    patterns: dict[str, Unwritten] = field(default_factory=dict)  # by kind
    precisions: tuple[str, ...] = ()  # those of the floor, where its products run in a wider one

    @property
    def names(self) -> list[str]:
        return [*self.patterns, *(f"{each} product" for each in self.precisions)]


class Recorded:
    """Records the reference when first asked. If that fails, the graph only has an obstacle."""

    def __init__(
        self, reference: Callable[..., Any], inputs: Callable[[], Inputs], has_tf32: bool
    ) -> None:
        self._reference, self._inputs, self.has_tf32 = reference, inputs, has_tf32
        self.faults: list[str] = []  # the harness's own, in looking for patterns

    @functools.cached_property
    def graph(self) -> Graph:
        try:
            return self._recorded()
        except Exception as error:  # not every reference can run while its operators are watched
            obstacle = Obstacle(Cause.NOT_RECORDED, explain(error, 200))
            return Graph(torch.device("cpu"), obstacles=[obstacle])

    def _recorded(self) -> Graph:
        inputs = self._inputs()
        try:
            return record(lambda: self._reference(*inputs), inputs, self.has_tf32)
        except torch.OutOfMemoryError:
            on_meta = map_tensors(lambda each: each.to("meta"), self._inputs())
        with placed_on(torch.device("meta")):
            return record(lambda: self._reference(*on_meta), on_meta, self.has_tf32)

    @functools.cached_property
    def patterns(self) -> list[Pattern]:
        return find_patterns(self.graph, self.faults)

    @property
    def upcasts(self) -> bool:
        """Whether any step yields more precision than the narrowest input has."""
        given = [each.dtype for each in self.graph.inputs if each.dtype.is_floating_point]
        made = [step.writes[0].dtype for step in self.graph.steps if step.writes]
        least = min((each.itemsize for each in given), default=8)
        return not made or any(each.is_floating_point and each.itemsize > least for each in made)

    @functools.cached_property
    def shortfall(self) -> Shortfall:
        """That of the reference as it is written."""
        slow = {each.kind: Unwritten(each.line) for each in reversed(self.patterns) if each.is_slow}
        wide = too_wide(self.graph, filter(is_wide, self.graph.steps))
        return Shortfall(dict(reversed(slow.items())), wide)

    def called_with_inputs(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Turns a Program's function into one that takes and returns what the reference does."""
        form = tree_structure(self.graph.answer)
        return lambda *inputs: tree_unflatten(run(*tensors_in(inputs)), form)


def too_wide(graph: Graph, steps: Iterable[Step]) -> tuple[str, ...]:
    """Returns the precisions of these steps, where they are a notable part of the graph's work."""
    flops: Counter[str] = Counter()
    for step in steps:
        flops[step.precision] += round(step.matrix_flops)
    least = _NOTABLE_SHARE * sum(step.matrix_flops for step in graph.steps)
    return tuple(sorted(precision for precision, amount in flops.items() if amount > least))
