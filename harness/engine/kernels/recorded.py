"""A trial's one recording of the reference, and what an implementation leaves of its patterns."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.patterns import Pattern, find_patterns, puts_in_doubt
from harness.engine.graph.products import is_wide
from harness.engine.graph.recording import record
from harness.engine.graph.steps import Graph, Step
from harness.engine.internals import tree_structure, tree_unflatten
from harness.engine.placing import placed_on
from harness.engine.tensors import Inputs, map_tensors, tensors_in
from harness.system.errors import explain

# Products with less of the task's matrix FLOPs than this, such as a router's, put no tier in doubt.
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Left:
    patterns: dict[str, str] = field(default_factory=dict)  # why, for each kind
    precisions: tuple[str, ...] = ()  # those of the floor, where its products run in a wider one

    @property
    def names(self) -> list[str]:
        return [*self.patterns, *(f"{each} product" for each in self.precisions)]


class Recorded:
    """It is made when it is first asked for. One that fails has an obstacle, and no steps."""

    def __init__(
        self, reference: Callable[..., Any], inputs: Callable[[], Inputs], has_tf32: bool
    ) -> None:
        self._reference, self._inputs, self.has_tf32 = reference, inputs, has_tf32

    @functools.cached_property
    def _found(self) -> tuple[Graph, list[Pattern]]:
        try:
            graph = self._recorded()
            return graph, find_patterns(graph)
        except Exception as error:
            obstacle = f"it could not be recorded ({explain(error, 200)})"
            return Graph(torch.device("cpu"), obstacle=obstacle), []

    def _recorded(self) -> Graph:
        inputs = self._inputs()
        try:
            return record(lambda: self._reference(*inputs), inputs, self.has_tf32)
        except torch.OutOfMemoryError:
            outlines = map_tensors(lambda each: each.to("meta"), self._inputs())
        with placed_on(torch.device("meta")):
            return record(lambda: self._reference(*outlines), outlines, self.has_tf32)

    @property
    def graph(self) -> Graph:
        return self._found[0]

    @property
    def patterns(self) -> list[Pattern]:
        return self._found[1]

    @property
    def upcasts(self) -> bool:
        """Whether any step yields more precision than the narrowest input has."""
        given = [each.dtype for each in self.graph.inputs if each.dtype.is_floating_point]
        made = [step.writes[0].dtype for step in self.graph.steps if step.writes]
        least = min((each.itemsize for each in given), default=8)
        return not made or any(each.is_floating_point and each.itemsize > least for each in made)

    @functools.cached_property
    def left(self) -> Left:
        """By the reference as it is written."""
        kinds = [each.kind for each in self.patterns if puts_in_doubt(each, self.graph)]
        return Left(
            dict.fromkeys(kinds, ""), too_wide(self.graph, filter(is_wide, self.graph.steps))
        )

    def called_with_inputs(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """From a Program's function to one of the reference's form."""
        form = tree_structure(self.graph.answer)
        return lambda *inputs: tree_unflatten(run(*tensors_in(inputs)), form)


def too_wide(graph: Graph, steps: Iterable[Step]) -> tuple[str, ...]:
    flops: Counter[str] = Counter()
    for step in steps:
        flops[step.precision] += round(step.matrix_flops)
    least = _NOTABLE_SHARE * sum(step.matrix_flops for step in graph.steps)
    return tuple(sorted(precision for precision, amount in flops.items() if amount > least))
