"""Other orders of the same algebra.

Each multilinear part of a graph is lifted to a network, ordered again by modelled time, and
written as torch's calls. The result is recorded like any reference. So a plan is counted, searched
for patterns and planned further by the same code as the graph that it came from.
"""

import contextlib
import math

from harness.engine.graph.layouts import Layout
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.plans.lowering import Lowering, Shared
from harness.engine.graph.plans.model import Model
from harness.engine.graph.plans.networks import weighted
from harness.engine.graph.plans.rearranging import without_repeats
from harness.engine.graph.plans.rolling import rolled
from harness.engine.graph.plans.search import Effort as Effort
from harness.engine.graph.plans.search import Reordering, Search
from harness.engine.graph.steps import Step
from harness.engine.graph.versions import Version

_MOST_PASSES = 5
_EFFORT_A_STEP = 2  # for its modelled time, and for recording it again
# A pass must bring the modelled time down to the first share, and a whole plan to the second.
_PASS_SHARE, _PLAN_SHARE = 0.98, 0.9


def plan_for(start: Version, model: Model, effort: Effort, in_fp32: bool = False) -> Version | None:
    """Returns the graph in a clearly cheaper order, if one is found within the effort."""
    graph = start.graph
    if not graph.steps or not start.can_change:
        return None
    effort.spend(_EFFORT_A_STEP * len(graph.steps))
    if effort.is_spent:
        return None
    best = start
    first_us = best_us = _modelled_us(start, model)
    passes = 0
    with contextlib.suppress(Mismatch):
        if batched := rolled(start):
            best, best_us = batched, _modelled_us(batched, model)
    while passes < _MOST_PASSES and not effort.is_spent:
        search, tried = Search(best.graph, model, _times(best, model), effort), []
        choices = {tuple(search.reorderings(is_hopeful)): None for is_hopeful in (False, True)}
        for chosen in filter(None, choices):
            with contextlib.suppress(Mismatch):
                tried.append(_reordered(best, chosen, in_fp32))
        times = [_modelled_us(each, model) for each in tried]
        if min(times, default=math.inf) > _PASS_SHARE * best_us:
            break
        best_us, passes = min(times), passes + 1
        best = tried[times.index(best_us)]
    if best_us >= _PLAN_SHARE * first_us:
        return None
    with contextlib.suppress(Mismatch):  # each pass sorts its rows anew
        best = (passes > 1 and without_repeats(best)) or best
    return best


def _times(version: Version, model: Model) -> dict[Step, float]:
    return model.steps_us(version.graph, version.patterns, version.costs)


def _modelled_us(version: Version, model: Model) -> float:
    return sum(_times(version, model).values())


def _reordered(version: Version, chosen: tuple[Reordering, ...], in_fp32: bool) -> Version:
    program, shared = version.new_program(), Shared()
    for each in reversed(chosen):
        assert each.root.source
        root, block = each.root, program.block(each.root.source)
        block.is_plain = False
        offsets = weighted(each.coordinates, root.value.strides).steps
        result = Lowering(block, shared, offsets, in_fp32).network(each.order).to(root.dtype)
        groups = [sorted(e.indices, key=lambda index: -e.steps[index]) for e in each.coordinates]
        if not each.is_whole:
            block.gives_part(root, block.let("part", result.grouped(*groups)))
            continue
        lacking = [index for group in groups for index in group if index not in result.indices]
        result = result.expanded([*lacking, *result.indices])
        layout = Layout(root.value.offset, tuple(((e.size, offsets[e]),) for e in result.indices))
        block.gives(root, block.let("planned", result.text), root.dtype, layout)
    lines = [
        each.root.source.line for each in chosen if each.order.network.cancels and each.root.source
    ]
    return version.rewritten_as(program, cancelling=lines)
