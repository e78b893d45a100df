"""Chooses the tensors of a graph that are worked out again in another order, and how."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.plans.lifting import Coordinates, Lifted
from harness.engine.graph.plans.model import Model, can_fuse, held_bytes
from harness.engine.graph.plans.networks import Leaf
from harness.engine.graph.plans.ordering import Order, Orderer
from harness.engine.graph.plans.rules import ROOTS, lifter_for
from harness.engine.graph.products import EIGHT_BIT
from harness.engine.graph.steps import Graph, Step, Value, View, in_order
from harness.engine.tensors import dtype_name

# A new order must save this share of what it replaces, and the second of the whole graph.
_LEAST_GAIN, _LEAST_SHARE = 0.15, 0.002
_MOST_TRIED, _CONE = 24, 16
# Of two that gain about as much, the one that changes less is taken.
_CLEARLY_MORE = 1.03

Key = tuple[Value, Step | None]  # a view, whatever reads it


class Effort:
    """A bound on the search, in steps and not in seconds, so that a floor is the same anywhere."""

    def __init__(self, most: int) -> None:
        self._left = most

    def spend(self, amount: int) -> None:
        self._left -= amount

    @property
    def is_spent(self) -> bool:
        return self._left < 0


@dataclass(frozen=True, eq=False)
class Reordering:
    root: View
    is_whole: bool  # the root is all of its step's result, and not only a part that is read
    coordinates: Coordinates
    order: Order
    leaves: list[Leaf]
    us: float

    @property
    def steps(self) -> frozenset[Step]:
        return self.order.network.steps

    @functools.cached_property
    def results_us(self) -> dict[object, float]:
        """The time of each result on its way, by a key that is equal for the same result."""
        nodes = [node for part in self.order.parts for node in part.nodes if node]
        return dict(pair for node in nodes for pair in node.results_us())


class Search:
    def __init__(
        self, graph: Graph, model: Model, times: dict[Step, float], effort: Effort
    ) -> None:
        self._graph, self._model, self._times, self._effort = graph, model, times, effort
        self._lifter, self._least_us = lifter_for(graph), _LEAST_SHARE * sum(times.values())
        # For each step, what reads its results. None stands for the caller.
        self._uses: dict[Step | None, list[tuple[Step | None, View]]] = defaultdict(list)
        for reader, views in [*((e, e.operands) for e in times), (None, graph.outputs)]:
            for view in views:
                self._uses[view.source].append((reader, view))
        for view in graph.host_reads:
            self._uses[view.source].append((None, view))
        self._tried: dict[Key, list[Reordering]] = {}
        self._fruitless: set[object] = set()

    def reorderings(self, is_hopeful: bool) -> list[Reordering]:
        """Returns the gainful ones, from the answer back.

        A step that several others read is saved only once all of them do without it, and a result
        that several need is worked out once. A search that `is_hopeful` shares both out.
        """
        chosen: list[Reordering] = []
        gone: set[Step] = set()
        kept: set[Step | None] = set()  # a chosen one reads their results
        users = self._users() if is_hopeful else Counter()
        for root, is_whole in self._roots():
            if root.source in gone:
                continue
            best, most_us = None, self._least_us
            for each in self._candidates(root, is_whole):
                shares = self._shares(each, gone, kept)
                saved = [self._times[e] * n for e, n in shares.items() if n == 1 or is_hopeful]
                common = (us * (1 - 1 / (users[key] or 1)) for key, us in each.results_us.items())
                gain_us = sum(saved) - each.us + sum(common)
                is_gain = gain_us > max(_CLEARLY_MORE * most_us, _LEAST_GAIN * sum(saved))
                if is_gain and self._reads_in_time(each, shares):
                    best, most_us = each, gain_us
            if best:
                chosen.append(best)
                gone |= {step for step, n in self._shares(best, gone, kept).items() if n == 1}
                kept |= {leaf.source for leaf in best.leaves}
        return chosen

    def _users(self) -> Counter[object]:
        """Counts the roots that could use each result."""
        return Counter(
            key
            for reorderings in self._tried.values()
            for key in {key for each in reorderings for key in each.results_us}
        )

    def _roots(self) -> Iterator[tuple[View, bool]]:
        """Yields each sum, each gather, and each small part of a result that is read alone."""
        for step in reversed(self._times):
            result = step.writes[0]
            if not (result.dtype.is_floating_point and result.elements) or result.buffer.is_input:
                continue
            if result.constant or step.precision in EIGHT_BIT:
                continue
            read = {view.value: view for _, view in self._uses[step] if view.is_final}
            if 0 < 2 * sum(each.distinct for each in read) <= result.elements:
                yield from ((each, False) for each in read.values() if each.elements)
            elif step.name in ROOTS:
                yield result, True

    def _candidates(self, root: View, is_whole: bool) -> list[Reordering]:
        key = root.value, root.source
        if key not in self._tried:
            cone = self._cone(root.source)
            # Layers that are alike are searched only until the first has shown no gain.
            form = root.shape, *((e.name, *(v.value.shape for v in e.operands)) for e in cone)
            is_worth = sum(map(self._times.__getitem__, cone)) > self._least_us
            is_new = form not in self._fruitless and not self._effort.is_spent
            self._tried[key] = list(self._search(root, is_whole)) if is_worth and is_new else []
            if not any(self._could_gain(each) for each in self._tried[key]):
                self._fruitless.add(form)
        return self._tried[key]

    def _could_gain(self, reordering: Reordering) -> bool:
        shares = self._shares(reordering, set(), set())
        return reordering.us < (1 - _LEAST_GAIN) * sum(
            self._times[e] * n for e, n in shares.items()
        )

    def _cone(self, last: Step | None) -> list[Step]:
        """Returns a step and the nearest ones behind it, as far as they could be lifted."""
        cone, pending = dict[Step, None](), [last]
        while pending and len(cone) < _CONE:
            step = pending.pop(0)
            if step and step not in cone and self._lifter.rule_for(step):
                cone[step] = None
                pending += [view.source for view in step.reads]
        return list(cone)

    def _is_worth_lifting(self, step: Step) -> bool:
        """Returns whether it leads to dear steps, or to cheap ones that can hide a low rank."""
        cone = self._cone(step)
        is_dear = sum(map(self._times.__getitem__, cone)) > self._least_us
        return is_dear or any(each.matrix_flops for each in cone)

    def _search(self, root: View, is_whole: bool) -> Iterator[Reordering]:
        """Lifts ever more steps behind the root, the nearest first, and at last all that it can."""
        assert root.source
        precision = root.source.precision or dtype_name(root.dtype) or "fp32"
        orderer = Orderer(self._model, precision)
        pending: list[frozenset[Step] | None] = [frozenset({root.source})]
        seen: set[frozenset[Step] | None] = set(pending)
        for count, opened in enumerate(pending, 1):
            if self._effort.is_spent:
                return
            with contextlib.suppress(Mismatch):
                lifted = self._lifter.lift(root, opened)
                self._effort.spend(lifted.visits)
                if opened is not None and count < _MOST_TRIED:
                    frontier = filter(self._is_worth_lifting, lifted.frontier)
                    more = [opened | {step} for step in frontier if opened | {step} not in seen]
                    seen.update(more)
                    pending += more[: _MOST_TRIED - len(pending)]
                if root.source in lifted.network.steps:
                    yield self._ordered(root, is_whole, lifted, orderer)
            if count == len(pending) == _MOST_TRIED:
                pending.append(None)

    def _ordered(self, root: View, is_whole: bool, lifted: Lifted, orderer: Orderer) -> Reordering:
        before = orderer.effort
        try:
            order = orderer.order(lifted.network)
        finally:
            self._effort.spend((orderer.effort - before) // 4)
        stored_us = self._model.moving_us(held_bytes(root)) if order.is_lazy else 0
        if all(reader and can_fuse(reader) for reader, _ in self._uses[root.source]):
            stored_us = 0
        leaves = list(lifted.network.leaves())
        return Reordering(root, is_whole, lifted.coordinates, order, leaves, order.us + stored_us)

    def _shares(
        self, reordering: Reordering, gone: set[Step], kept: set[Step | None]
    ) -> dict[Step, float]:
        """Returns for each of its steps the share of that step's uses that it does away with."""
        root, shares = reordering.root, dict[Step | None, float]()
        read = {leaf.source for leaf in reordering.leaves}
        for step in reversed(in_order(reordering.steps)):
            uses = [
                1.0 if step is root.source and view.value == root.value else shares.get(reader, 0)
                for reader, view in self._uses[step]
                if reader not in gone
            ]
            if step is root.source and reordering.is_whole:
                shares[step] = 1
            elif step not in read and step not in kept and step not in gone:
                shares[step] = sum(uses) / len(uses) if uses else 1
        return {step: share for step, share in shares.items() if step}

    def _reads_in_time(self, reordering: Reordering, shares: dict[Step, float]) -> bool:
        """Returns whether no step that stays has written over one of its operands by then."""
        assert reordering.root.source
        for leaf in reordering.leaves:
            for reader, _ in self._uses[leaf.source]:
                overwrites = reader and any(e.buffer is leaf.value.buffer for e in reader.writes)
                is_before = reader and reader.index < reordering.root.source.index
                if reader and overwrites and is_before and shares.get(reader) != 1:
                    return False
        return True
