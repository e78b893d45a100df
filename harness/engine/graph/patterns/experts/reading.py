"""Recognises Python loops that are one batched call: over sequences, and over experts."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

from harness.engine.graph.patterns.attention.reading import MOST_READ, Attention
from harness.engine.graph.products import factors_of
from harness.engine.graph.steps import Buffer, Step, View
from harness.engine.graph.tracing import copied_operand, scalar_factor

_PARTIAL_WRITES = ("index_put", "index_add", "index_copy", "scatter_add", "scatter_reduce", "copy")


@dataclass(frozen=True, eq=False)
class Sequences:
    """Attention on one slice of the same queries after another."""

    kind: ClassVar[str] = "ragged attention"
    parts: list[Attention]

    @property
    def products(self) -> list[Step]:
        return [step for part in self.parts for step in part.products]


@dataclass(frozen=True, eq=False)
class Experts:
    """Products of one group of rows after another, whose results go into one tensor."""

    kind: ClassVar[str] = "experts"
    writes: list[Step]  # one for each group, or one `cat` of them all
    results: list[View]  # what each group writes
    own: list[list[Step]]  # each group's products. One without rows has none

    @property
    def products(self) -> list[Step]:
        return sorted(itertools.chain(*self.own), key=lambda step: step.index)


def find_sequences(found: list[Attention]) -> list[Attention | Sequences]:
    by_queries: dict[object, list[Attention]] = defaultdict(list)
    for each in found:
        last: object = each
        if each.queries:
            last = _slice_of(each.queries[0].at.view) or each
        elif len(found) > MOST_READ:  # it was not read, and goes on the loop before it
            last = next(reversed(by_queries), each)
        by_queries[last].append(each)
    return [Sequences(parts) if len(parts) > 1 else parts[0] for parts in by_queries.values()]


def _slice_of(view: View | None) -> Buffer | None:
    """The earliest tensor that a view was cut from, through copies and scalings."""
    found = None
    while view:
        found = view.buffer if view.bytes < view.buffer.bytes else found
        if (step := view.source) is None:
            break
        scaled = scalar_factor(step)
        view = scaled[0] if scaled else copied_operand(step)
    return found


def find_experts(live: list[Step], taken: set[Step]) -> list[Experts]:
    chains: dict[Step, list[Step]] = {}  # by their last step
    for step in (each for each in live if each.name in _PARTIAL_WRITES):
        before = step.args[0].source
        continues = before in chains and before.name == step.name
        chains[step] = [*chains.pop(before), step] if continues else [step]
    groups = [(steps, [written_by(step) for step in steps]) for steps in chains.values()]
    joins = [step for step in live if step.name == "cat" and step.argument(1, "dim", 0) == 0]
    groups += [([step], list(step.args[0])) for step in joins]
    found = []
    for writes, results in groups:
        if len(results) < 2 or not all(isinstance(each, View) for each in results):
            continue
        own = _own_products(results, set(writes))
        for turns in _passes(own) if len(writes) > 1 else [slice(None)]:
            loop = Experts(writes[turns], results[turns], own[turns])
            if _are_experts(loop.own) and not taken & set(loop.products):
                found.append(loop)
                taken = taken | set(loop.products)
    return found


def _passes(own: list[list[Step]]) -> list[slice]:
    """An outer loop, as over each token's slots, goes through the weights again."""
    starts, seen = [0], set[object]()
    for turn, steps in enumerate(own):
        if factors := steps and factors_of(steps[0]):
            if _place_of(factors.right) in seen:
                starts, seen = [*starts, turn], set()
            seen.add(_place_of(factors.right))
    return [slice(*ends) for ends in itertools.pairwise([*starts, len(own)])]


def _place_of(view: View) -> object:
    while (
        view.bytes == view.buffer.bytes and view.source and (earlier := copied_operand(view.source))
    ):
        view = earlier
    return view.buffer, view.value.offset


def _are_experts(own: list[list[Step]]) -> bool:
    """Each has other rows and other weights, and the weights have one size."""
    working = [[f for f in map(factors_of, steps) if f] for steps in own if steps]
    sizes = {tuple((f.batch, f.k, f.n) for f in each) for each in working}
    if len(working) < 2 or len(sizes) > 1 or any(batch > 1 for batch, _, _ in sizes.pop()):
        return False
    operands = [(_place_of(each[0].left), _place_of(each[0].right)) for each in working]
    return all(len(set(places)) == len(working) for places in zip(*operands, strict=True))


def written_by(step: Step) -> View:
    view: View = step.args[{"copy": 1, "index_put": 2}.get(step.name, 3)]
    return view


def _own_products(results: list[View], writes: set[Step]) -> list[list[Step]]:
    """The products that lie behind just one result each."""
    owners: dict[Step, int | None] = {}
    for owner, result in enumerate(results):
        pending = [result.source]
        while pending:
            step = pending.pop()
            if step is None or step in writes or (step in owners and owners[step] in (owner, None)):
                continue
            owners[step] = None if step in owners else owner
            pending += [view.source for view in step.reads]
    own: list[list[Step]] = [[] for _ in results]
    for step in sorted(owners, key=lambda step: step.index):
        if (index := owners[step]) is not None and factors_of(step):
            own[index].append(step)
    return own
