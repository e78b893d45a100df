"""Finds where the softmaxes of several tiles of keys become that of a whole row.

There are many ways to carry a running maximum and sum. So the steps are not matched, but run in
miniature: each tile has two keys with random scores, and one random value for each. A tensor that
then equals the attention over all of a row's tiles is its result.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.layouts import Layout, Probe, ravel
from harness.engine.graph.obstacles import REFUSALS, Mismatch
from harness.engine.graph.patterns.attention.reading import Attention
from harness.engine.graph.steps import Buffer, Graph, Step, View, steps_behind
from harness.engine.graph.tracing import At, offsets_of, onward
from harness.engine.internals import tree_map_only
from harness.engine.tensors import tensors_in

_SHAPE = 8, 2  # trials, and keys
_ALONG_KEYS: dict[str, Callable[..., Tensor]] = {
    "amax": torch.amax,
    "max": torch.amax,
    "sum": torch.sum,
    "logsumexp": torch.logsumexp,
    "_softmax": torch.softmax,
    "_safe_softmax": torch.softmax,
    "_log_softmax": torch.log_softmax,
}


@dataclass(frozen=True)
class _Small:
    """A tensor of one tile of queries in miniature, and where some of its real elements lie."""

    numbers: Tensor
    place: tuple[Probe, At] | None = None


# By the number of the tile of queries. None stands for all of them alike.
_Tiled = dict[int | None, _Small]


@dataclass(frozen=True)
class Merged:
    view: View  # of a whole buffer
    offsets: list[Layout]  # for each tile of queries


@dataclass(frozen=True)
class Merging:
    results: tuple[Merged, Merged | None]  # the output, and the log-sum-exp if that is worked out
    steps: list[Step]  # that lead from the tiles to them


def merging_of(graph: Graph, rows: Sequence[Sequence[Attention]]) -> Merging:
    """`rows` has the attentions of each tile of queries. Raises Mismatch unless they are merged."""
    run, found = _Run(graph, rows), dict[str, Merged]()
    last = max(each.products[-1].index for row in rows for each in row)
    for step in graph.steps:
        if run.take(step) and step.index >= last:
            view = step.writes[0].seen_as(graph.bases[step.writes[0].buffer][0])
            for name, expected in run.expected.items():
                if name not in found and (merged := _if_equal(view, run.read(view), expected)):
                    found[name] = merged
    if "out" not in found:
        raise Mismatch("its tiles do not add up to one softmax")
    behind = steps_behind(each.view for each in found.values())
    return Merging((found["out"], found.get("lse")), [e for e in behind if e in run.steps])


def _if_equal(view: View, tiled: _Tiled, expected: list[Tensor]) -> Merged | None:
    smalls = [tiled.get(at) for at in range(len(expected))]
    places = [
        small.place
        for small, numbers in zip(smalls, expected, strict=True)
        if small and small.place and torch.allclose(small.numbers, numbers, 1e-5, 1e-5)
    ]
    return Merged(view, [offsets_of(*e) for e in places]) if len(places) == len(smalls) else None


class _Run:
    def __init__(self, graph: Graph, rows: Sequence[Sequence[Attention]]) -> None:
        self._graph, self.steps = graph, set[Step]()
        self._parts: dict[Buffer, dict[object, _Tiled]] = defaultdict(dict)  # by region
        self._scores: dict[Step, _Tiled] = {}
        self._values: dict[Step, Tensor] = {}
        self._places: dict[Step | None, tuple[Probe, At]] = {}
        self.expected: dict[str, list[Tensor]] = {"out": [], "lse": []}
        generator = torch.Generator().manual_seed(0)
        for number, row in enumerate(rows):
            size = 2, len(row), *_SHAPE
            scores, values = torch.randn(size, generator=generator, device="cpu").double()
            for attention, *own in zip(row, scores, values, strict=True):
                self._add(attention, number, *own)
            lse = scores.logsumexp((0, 2))[:, None]
            self.expected["lse"].append(lse)
            self.expected["out"].append(((scores - lse).exp() * values).sum((0, 2))[:, None])

    def _add(self, attention: Attention, number: int, scores: Tensor, values: Tensor) -> None:
        assert attention.result
        for step in (attention.products[0], *attention.scores.steps):
            self._scores[step] = {number: _Small(scores)}
        self._values[attention.products[-1]] = values
        self._places[attention.result.at.view.source] = attention.result.probe, attention.result.at
        probe = Probe(*attention.sizes)
        for each in attention.statistics:
            self._places[each.view.source] = probe, At(each.view, each.layout.at(probe.coordinates))

    def read(self, view: View) -> _Tiled:
        """Returns what is known of it, which may be nothing."""
        parts = self._parts[view.buffer]
        if view.bytes == view.buffer.bytes and len(parts) > 1:
            return {at: e for part in parts.values() for at, e in part.items() if at is not None}
        if view.region in parts:
            return parts[view.region]
        whole = parts.get(view.seen_as(self._graph.bases[view.buffer][0]).region, {})
        return whole if None in whole else {}

    def take(self, step: Step) -> bool:
        """Runs one step, and returns whether its result comes from the tiles."""
        if not step.writes:
            return False
        result, tiled = step.writes[0], _Tiled()
        with contextlib.suppress(*REFUSALS):
            tiled = self._result_of(step)
        if place := self._places.get(step):
            tiled = {at: _Small(each.numbers, place) for at, each in tiled.items()}
        if result.bytes == result.buffer.bytes:
            self._parts[result.buffer].clear()
        self._parts[result.buffer][result.region] = tiled
        if tiled.keys() - {None}:
            self.steps.add(step)
        return step in self.steps

    def _result_of(self, step: Step) -> _Tiled:
        if step in self._scores:
            return self._scores[step]
        if step.fill is not None:
            return {None: _Small(torch.full(_SHAPE, step.fill, dtype=torch.float64, device="cpu"))}
        if step.name == "cat":
            return self._joined(step)
        if step in self._values:
            weights = (each for view in step.reads for each in self.read(view).items())
            return {at: _along(torch.sum, e.numbers * self._values[step]) for at, e in weights}
        if step.name in _ALONG_KEYS and not step.elementwise:
            operand = self.read(step.args[0])
            return {at: _along(_ALONG_KEYS[step.name], e.numbers) for at, e in operand.items()}
        is_by_element = step.elementwise or step.name == "log_sigmoid_forward"
        return self._by_element(step) if is_by_element else {}

    def _by_element(self, step: Step) -> _Tiled:
        is_copy = step.name in ("_to_copy", "clone", "copy")
        views = [step.args[step.name == "copy"]] if is_copy else step.operands
        operands, result = {view: self.read(view) for view in views}, _Tiled()
        for at in {at for each in operands.values() for at in each}:
            own = {view: each.get(at, each.get(None)) for view, each in operands.items()}
            known = {view: small for view, small in own.items() if small}
            if len(known) < len(own):
                continue
            numbers = {view: small.numbers.clone() for view, small in known.items()}
            if is_copy:
                made = numbers[views[0]].double()
            else:
                args, kwargs = tree_map_only(View, numbers.get, (step.args, step.kwargs))
                made = tensors_in(step.func(*args, **kwargs))[0]
            result[at] = _Small(made, _place_after(step, list(known.values())))
        return result

    def _joined(self, step: Step) -> _Tiled:
        pieces, result, joined = step.args[0], step.writes[0], _Tiled()
        dim = step.argument(1, "dim", 0)
        starts = itertools.accumulate((each.shape[dim] for each in pieces), initial=0)
        for piece, start in zip(pieces, starts, strict=False):
            for at, small in self.read(piece).items():
                if small.place and (inside := small.place[1].within(piece.value)):
                    inside[dim] = inside[dim] + start
                    moved = At(result, ravel(inside, result.shape, inside[0]))
                    joined[at] = _Small(small.numbers, (small.place[0], moved))
        return joined


def _along(function: Callable[..., Tensor], numbers: Tensor) -> _Small:
    return _Small(function(numbers, -1).reshape(_SHAPE[0], -1).expand(_SHAPE))


def _place_after(step: Step, operands: list[_Small]) -> tuple[Probe, At] | None:
    """Follows an operand that has the values' width, or else one with a number for each row."""
    places = [each.place for each in operands if each.place]
    for probe, at in sorted(places, key=lambda each: -len(each[0].sizes)):
        if written := onward(at, step):
            return probe, written.at
    return None
