"""A trial's one recording of the reference, and what an implementation leaves of its patterns."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.counting import count_version
from harness.engine.graph.obstacles import Cause, Obstacle
from harness.engine.graph.planning import Plans, plans_of
from harness.engine.graph.products import is_wide
from harness.engine.graph.recording import Watcher, record
from harness.engine.graph.rewriting import Unwritten
from harness.engine.graph.steps import Graph, Step
from harness.engine.graph.versions import Version
from harness.engine.placing import placed_on
from harness.engine.tensors import Inputs, map_tensors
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


class Recorded(Version):
    """The reference as it is written. If recording it fails, its graph only has an obstacle."""

    def __init__(
        self, reference: Callable[..., Any], inputs: Callable[[], Inputs], has_tf32: bool
    ) -> None:
        super().__init__(self._record_safely, inputs, has_tf32, faults=[])
        self._reference = reference

    def _record_safely(self, watcher: Watcher) -> Graph:
        try:
            return self._record(watcher)
        except Exception as error:  # not every reference can run while its operators are watched
            obstacle = Obstacle(Cause.NOT_RECORDED, explain(error, 200))
            return Graph(torch.device("cpu"), obstacles=[obstacle])

    def _record(self, watcher: Watcher) -> Graph:
        inputs = self.inputs()
        try:
            return record(lambda: self._reference(*inputs), inputs, self.has_tf32, True, watcher)
        except torch.OutOfMemoryError:
            on_meta = map_tensors(lambda each: each.to("meta"), self.inputs())
        with placed_on(torch.device("meta")):
            return record(lambda: self._reference(*on_meta), on_meta, self.has_tf32)

    @functools.cached_property
    def plans(self) -> Plans:
        return plans_of(self, count_version(self))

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


def too_wide(graph: Graph, steps: Iterable[Step]) -> tuple[str, ...]:
    """Returns the precisions of these steps, where they are a notable part of the graph's work."""
    flops: Counter[str] = Counter()
    for step in steps:
        flops[step.precision] += round(step.matrix_flops)
    least = _NOTABLE_SHARE * sum(step.matrix_flops for step in graph.steps)
    return tuple(sorted(precision for precision, amount in flops.items() if amount > least))
