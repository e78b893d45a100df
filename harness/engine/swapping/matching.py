"""Finds a region's steps in a graph, by their structure alone.

Operators, constants, dtypes, numbers of dimensions and the flow of data must be equal. Sizes may
differ, except for those of weights.
"""

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Graph, Step, Value, View, views_in
from harness.engine.internals import arguments_with_defaults
from harness.engine.swapping.ranked import Ranked
from harness.engine.tensors import dtype_name

_RESHAPES = ("view", "_unsafe_view", "reshape")
_SIZES = ("size", "shape")
_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking")
_REACH = 64  # other steps that may lie between two results of one region


@dataclass
class Match:
    region: Ranked
    steps: dict[Step, Step] = field(default_factory=dict)  # the region's, and the graph's
    inputs: dict[Value, View] = field(default_factory=dict)
    values: dict[Value, Value] = field(default_factory=dict)

    def copy(self) -> "Match":
        return Match(self.region, dict(self.steps), dict(self.inputs), dict(self.values))

    @property
    def other_sizes(self) -> int:
        """How many of its inputs' sizes are not those that were ranked."""
        pairs = ((ours.shape, view.shape) for ours, view in self.inputs.items())
        return sum(a != b for shapes in pairs for a, b in zip(*shapes, strict=True))


@dataclass(frozen=True)
class Miss:
    """Where a region came nearest to matching, and what differed."""

    agreed: int  # steps that were compared by then
    step: Step
    why: str


class Search:
    """Looks for one region in one graph. `weights` are the values whose sizes must be equal."""

    def __init__(self, region: Ranked, graph: Graph, weights: Collection[Value] = ()) -> None:
        self._region, self._graph, self._weights = region, graph, weights
        self.nearest: Miss | None = None

    def matches(self) -> Iterator[Match]:
        """Yields each place that has the region's structure. They may overlap."""
        sinks = self._region.sinks
        for step in self._graph.steps if sinks else ():
            if match := self._extended(Match(self._region), sinks, step):
                yield match

    def _extended(self, match: Match, sinks: list[Step], step: Step) -> Match | None:
        """Returns the match with `step` as the first of these sinks, and the rest after it."""
        first, *rest = sinks
        if _operator(first) != _operator(step):
            return None
        match = match.copy()
        try:
            self._same_step(match, first, step)
            if not rest:
                _require_ranked_shapes(match)
                return match
        except Mismatch as why:
            if not self.nearest or len(match.steps) > self.nearest.agreed:
                self.nearest = Miss(len(match.steps), step, str(why))
            return None
        reach = rest[0].index - first.index + _REACH
        later = self._graph.steps[step.index + 1 : step.index + 1 + reach]
        return next(filter(None, (self._extended(match, rest, each) for each in later)), None)

    def _same_step(self, match: Match, ours: Step, theirs: Step | None) -> None:
        if theirs is None or not theirs.writes:
            raise Mismatch(f"there is no {ours.name}")
        if match.steps.get(ours) is theirs:
            return
        if ours in match.steps or theirs in match.steps.values():
            raise Mismatch(f"{ours.name} is connected in another way")
        self._same_operator(ours, theirs)
        match.steps[ours] = theirs
        for one, other in zip(ours.writes, theirs.writes, strict=False):
            match.values[self._region.filled.get(ours, one.value)] = other.value
        if ours.fill is not None:
            self._same_argument(match, ours, "value", ours.fill, theirs.fill)
            self._same_argument(match, ours, "dtype", ours.result.dtype, theirs.result.dtype)
            self._same_argument(match, ours, "tensor", ours.args[:1], theirs.args[:1])
        else:
            self._same_arguments(match, ours, theirs)

    def _same_operator(self, ours: Step, theirs: Step) -> None:
        if _operator(ours) != _operator(theirs):
            raise Mismatch(f"it has {theirs.name} where the region has {ours.name}")

    def _same_arguments(self, match: Match, ours: Step, theirs: Step) -> None:
        one, other = _arguments(ours), _arguments(theirs)
        for name in one | other:
            if name not in (*_SIZES, *_PLACEMENT):
                self._same_argument(match, ours, name, one.get(name), other.get(name))

    def _same_argument(self, match: Match, step: Step, name: str, ours: Any, theirs: Any) -> None:
        are_lists = isinstance(ours, list | tuple) and isinstance(theirs, list | tuple)
        if isinstance(ours, View) and isinstance(theirs, View):
            self._same_view(match, ours, theirs)
        elif are_lists and len(ours) == len(theirs) and views_in(ours):
            for one, other in zip(ours, theirs, strict=True):
                self._same_argument(match, step, name, one, other)
        elif _spelled(ours) != _spelled(theirs):
            given = f"{_spelled(theirs)} as its {name}"
            raise Mismatch(f"{step.name} has {given}, and the region has {_spelled(ours)}")

    def _same_view(self, match: Match, ours: View, theirs: View) -> None:
        if ours.source:
            self._same_step(match, ours.source, theirs.source)
        if ours.dtype != theirs.dtype or len(ours.shape) != len(theirs.shape):
            raise Mismatch(f"it has {_form(theirs)} where the region has {_form(ours)}")
        if ours.value in self._region.graph.inputs:
            self._bind(match, ours, theirs)
            return
        maker, other = self._region.graph.makers[ours.value], self._graph.makers.get(theirs.value)
        if ours.value in self._region.filled.values():
            maker = self._region.graph.makers[maker.args[0].value]
            self._same_step(match, maker, other)
            return
        if maker.writes:
            self._same_step(match, maker, other)
        elif other is None or other.writes:
            raise Mismatch(f"there is no {maker.name}")
        else:
            self._same_operator(maker, other)
            self._same_arguments(match, _at(maker, ours), _at(other, theirs))
        assert other
        if _position(ours.value, maker) != _position(theirs.value, other):
            raise Mismatch(f"it takes another result of {maker.name}")
        match.values[ours.value] = theirs.value

    def _bind(self, match: Match, ours: View, theirs: View) -> None:
        if theirs.value in self._weights and ours.shape != theirs.shape:
            raise Mismatch(f"its weight is {_form(theirs)}, and the region's {_form(ours)}")
        if ours.source:  # the region itself has written to it
            return
        bound = match.inputs.setdefault(ours.value, theirs)
        if (bound.value, bound.source) != (theirs.value, theirs.source):
            raise Mismatch("it reads two tensors where the region reads one twice")


def _require_ranked_shapes(match: Match) -> None:
    """Raises Mismatch if inputs of the ranked sizes are reshaped in another way."""
    made = {view.buffer for step in match.steps.values() for view in step.writes}
    if any(
        view.buffer in made and view.source in match.steps.values()
        for view in match.inputs.values()
    ):
        raise Mismatch("it reads its own result where the region reads an input")
    if not match.other_sizes:
        for ours, theirs in match.values.items():
            # Statistics that a norm does not keep are empty on some devices only.
            if ours.shape != theirs.shape and ours.elements and theirs.elements:
                shapes = f"{list(theirs.shape)} where the region has {list(ours.shape)}"
                raise Mismatch(f"it has the sizes {shapes}")


def _operator(step: Step) -> object:
    if step.fill is not None:
        return "fill"
    is_reshape = step.name in _RESHAPES and isinstance(step.args[1], list | tuple)
    return "reshape" if is_reshape else step.func


def _arguments(step: Step) -> dict[str, Any]:
    return arguments_with_defaults(step.func, step.args, step.kwargs)


def _at(maker: Step, view: View) -> Step:
    """Returns the step that made a view, with its operand as it is when the view is read."""
    operand = maker.args[0]
    return dataclasses.replace(maker, args=(view.seen_as(operand.value), *maker.args[1:]))


def _position(value: Value, maker: Step) -> int:
    return [view.value for view in views_in(maker.result)].index(value)


def _spelled(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_spelled, argument))}]"
    return "a tensor" if isinstance(argument, View) else repr(argument)


def _form(view: View) -> str:
    return f"{dtype_name(view.dtype) or view.dtype} {list(view.shape)}"
