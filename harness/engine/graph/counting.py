"""Counts a task's work by watching its reference run, on meta tensors or on real ones."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.core.work import Work
from harness.engine.graph.costs import Costs
from harness.engine.graph.listing import listing_of
from harness.engine.graph.obstacles import contained
from harness.engine.graph.operators import GATHERS
from harness.engine.graph.patterns import Pattern, find_patterns, kinds_of
from harness.engine.graph.recording import record
from harness.engine.graph.steps import Buffer, Graph, Step, View
from harness.engine.internals import without_function_modes
from harness.engine.tensors import Inputs, storage_bytes


@dataclass(frozen=True)
class Count:
    work: Work
    tensor_bytes: int  # what the inputs and outputs occupy
    doubts: tuple[str, ...]  # why the work is an estimate
    needs_data: bool  # real inputs would give a better count
    steps: int
    patterns: tuple[str, ...] = ()  # their kinds
    listing: Callable[[], str] = str  # writes the graph for people to read


def count_work(
    reference: Callable[..., Any], inputs: Inputs, has_tf32: bool, backward: bool = False
) -> Count:
    """Records the reference, and counts what its answer or a change to an input depends on.

    With `backward`, the forward pass that comes first has no FLOPs.
    """
    graph = record(lambda: reference(*inputs), inputs, has_tf32, whole_calls=not backward)
    return count_graph(graph, inputs, backward)


def count_graph(graph: Graph, inputs: Inputs, backward: bool = False) -> Count:
    faults: list[str] = []
    patterns = find_patterns(graph, faults)
    costs = costs_of(graph, patterns, faults)
    forward = set(graph.steps[: graph.forward_steps if backward else 0])
    for step in forward:
        costs[step].matrix_flops = costs[step].vector_flops = 0
    outputs = graph.outputs
    demand, written = _Regions(), _Regions()
    for view in outputs:
        # Returning an input, or a view of one, moves nothing.
        if not view.buffer.is_input:
            demand.add(view, view.bytes)
            written.add(view, view.bytes)
    live = _live_steps(graph.steps, costs, demand, written)
    doubts = [*faults, *(costs[step].doubt for step, _ in live if costs[step].doubt)]
    names = {step.name for step, _ in live}
    if graph.forward_steps and {"_softmax_backward_data", "bmm"} <= names:
        doubts.append("in attention's gradient, every score is counted, masked or not")
    read = demand.total(inputs_only=True)
    # What such a kernel fills looks as if it had been allocated and never written.
    if not read and any("empty" in step.name for step, _ in live):
        read = storage_bytes(inputs)
        doubts.append("the reference works outside torch's operators, so no FLOPs are counted")
    matrix: dict[str, float] = defaultdict(float)
    for step, _ in live:
        if costs[step].matrix_flops:
            matrix[step.precision] += costs[step].matrix_flops
    wide = any(view.buffer.precision == "fp64" for view in outputs)
    work = Work(
        matrix_flops={precision: round(flops) for precision, flops in matrix.items()},
        vector_flops=round(sum(costs[step].vector_flops * share for step, share in live)),
        vector_precision="fp64" if wide else "fp32",
        bytes=round(read + written.total()),
        estimated=bool(doubts),
        serial_products=_longest_chain([e for e, _ in reversed(live) if e not in forward]),
    )
    needs_data = any(costs[step].needs_data for step, _ in live)
    returned = {view.buffer for view in outputs if not view.buffer.is_input}
    held = storage_bytes(inputs) + sum(buffer.bytes for buffer in returned)
    return Count(
        work,
        held,
        tuple(dict.fromkeys(doubts)),
        needs_data,
        len(graph.steps),
        kinds_of(patterns),
        functools.partial(listing_of, graph, patterns, costs),
    )


def costs_of(graph: Graph, patterns: list[Pattern], faults: list[str]) -> Costs:
    costs = Costs(graph)
    with contained(faults, "counting the patterns"), without_function_modes():
        for pattern in patterns:
            pattern.recount(costs)
    return costs


def _longest_chain(steps: list[Step]) -> int:
    """Returns the most matrix products of which each needs the result of the one before."""
    depths: dict[Step | None, int] = {}
    for step in steps:
        before = max((depths.get(view.source, 0) for view in step.reads), default=0)
        depths[step] = before + step.serial
    return max(depths.values(), default=0)


def operator_bytes(graph: Graph) -> int:
    """Returns what its operators read and write, if each goes to memory for all of it."""
    return round(sum(step.moved_bytes for step in graph.steps))


class _Regions:
    """The bytes of each buffer that are touched. A region that is touched twice counts once."""

    def __init__(self) -> None:
        self._bytes: dict[Buffer, dict[object, float]] = defaultdict(dict)

    def add(self, view: View, amount: float, key: object = None) -> None:
        regions, key = self._bytes[view.buffer], key or view.region
        regions[key] = max(amount, regions.get(key, 0))

    def of(self, buffer: Buffer) -> float:
        return min(buffer.bytes, sum(self._bytes.get(buffer, {}).values()))

    def total(self, inputs_only: bool = False) -> float:
        return sum(self.of(each) for each in self._bytes if each.is_input or not inputs_only)


def _live_steps(
    steps: list[Step], costs: Costs, demand: _Regions, written: _Regions
) -> list[tuple[Step, float]]:
    """Walks back from the answer. With each step comes the share of its output that is used.

    So `table.float()[rows]` reads those rows, as a kernel would, and not the whole table.
    """
    live = []
    for step in reversed(steps):
        share = 0.0
        for view in step.writes:
            if view.buffer.is_input:
                written.add(
                    view, view.bytes * step.write_share, step if step.write_share < 1 else None
                )
            used = view.bytes if view.buffer.is_input else demand.of(view.buffer)
            share = max(share, min(1, used / view.bytes) if view.bytes else 0)
        if not share:
            continue
        # A gather reads only the rows whose copies are used.
        is_partial = step.elementwise or step.name in GATHERS or step.name == "repeat"
        share = share if is_partial else 1
        live.append((step, share))
        for view in step.reads:
            # A broadcast operand is needed about as long as any of the output is.
            is_table = not step.elementwise and view is step.reads[0]
            follows = is_table or view.elements == step.writes[0].elements
            part = costs.share_of(view) * (share if follows else 1)
            # Two gathers are taken to pick different rows.
            is_gathered = costs.share_of(view) < 1 and not step.matrix_flops
            demand.add(view, view.bytes * part, step if is_gathered else None)
    return live
