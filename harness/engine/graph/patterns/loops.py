"""Recognises Python loops that are one batched call: over sequences, and over experts."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

from harness.engine.graph.patterns.attention import MOST_READ, Attention
from harness.engine.graph.patterns.products import factors_of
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
        if len(results) > 1 and all(isinstance(each, View) for each in results):
            loop = Experts(writes, results, _own_products(results, set(writes)))
            if loop.own and not taken & set(loop.products):
                found.append(loop)
                taken = taken | set(loop.products)
    return found


def written_by(step: Step) -> View:
    view: View = step.args[{"copy": 1, "index_put": 2}.get(step.name, 3)]
    return view


def _own_products(results: list[View], writes: set[Step]) -> list[list[Step]]:
    """The products behind just one result each. Empty unless the groups are alike, and apart."""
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
    working = [steps for steps in own if steps]
    # Rows differ from group to group. The size of the weights does not.
    sizes = {tuple((f.batch, f.k, f.n) for f in map(factors_of, s) if f) for s in working}
    if len(working) < 2 or len(sizes) > 1 or any(batch > 1 for batch, _, _ in sizes.pop()):
        return []
    firsts = [f for f in (factors_of(steps[0]) for steps in working) if f]
    are_apart = all(
        len({each.value for each in views}) == len(views)
        for views in ([f.left for f in firsts], [f.right for f in firsts])
    )
    return own if are_apart else []
