"""Recognises a Python loop over experts."""

import itertools
from dataclasses import dataclass

from harness.engine.graph.products import factors_of
from harness.engine.graph.steps import Step, View
from harness.engine.graph.tracing import copied_operand

_PARTIAL_WRITES = ("index_put", "index_add", "index_copy", "scatter_add", "scatter_reduce", "copy")


@dataclass(frozen=True, eq=False)
class Experts:
    """Products of one group of rows after another, whose results go into one tensor."""

    writes: list[Step]  # one for each group, or one `cat` of them all
    results: list[View]  # what each group writes
    turns: list[list[Step]]  # the steps that only one group's result depends on

    @property
    def own(self) -> list[list[Step]]:
        """Each group's products. One without rows has none."""
        return [list(filter(factors_of, steps)) for steps in self.turns]

    @property
    def products(self) -> list[Step]:
        return sorted(itertools.chain(*self.own), key=lambda step: step.index)


def find_experts(live: list[Step]) -> list[Experts]:
    chains: dict[Step, list[Step]] = {}  # by their last step
    for step in (each for each in live if each.name in _PARTIAL_WRITES):
        before = step.args[0].source
        continues = before in chains and before.name == step.name
        chains[step] = [*chains.pop(before), step] if continues else [step]
    groups = [(steps, [written_by(step) for step in steps]) for steps in chains.values()]
    joins = [step for step in live if step.name == "cat" and step.argument(1, "dim", 0) == 0]
    groups += [([step], list(step.args[0])) for step in joins]
    loops, free = [], set(live)
    for writes, results in groups:
        if len(results) < 2 or not all(isinstance(each, View) for each in results):
            continue
        whole = Experts(writes, results, _own_steps(results, set(writes)))
        for some in _passes(whole.own) if len(writes) > 1 else [slice(None)]:
            loop = Experts(writes[some], results[some], whole.turns[some])
            if _are_experts(loop.own) and free.issuperset(loop.products):
                loops.append(loop)
                free -= set(loop.products)
    return loops


def _passes(own: list[list[Step]]) -> list[slice]:
    """Splits the turns where an outer loop, as over each token's slots, starts again."""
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
    """Returns whether each turn has other rows and other weights, all of one size."""
    working = [[f for f in map(factors_of, steps) if f] for steps in own if steps]
    sizes = {tuple((f.batch, f.k, f.n) for f in each) for each in working}
    if len(working) < 2 or len(sizes) > 1 or any(batch > 1 for batch, _, _ in sizes.pop()):
        return False
    operands = [(_place_of(each[0].left), _place_of(each[0].right)) for each in working]
    return all(len(set(places)) == len(working) for places in zip(*operands, strict=True))


def written_by(step: Step) -> View:
    view: View = step.args[{"copy": 1, "index_put": 2}.get(step.name, 3)]
    return view


def _own_steps(results: list[View], writes: set[Step]) -> list[list[Step]]:
    """Returns, for each result, the steps that lie behind it alone."""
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
        if (index := owners[step]) is not None:
            own[index].append(step)
    return own
