"""Counts a task's work by watching its reference run, on meta tensors or on real ones."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.core.work import Work
from harness.engine.graph.costs import Costs
from harness.engine.graph.listing import listing_of
from harness.engine.graph.operators import GATHERS, NON_LINEAR, SPECIAL
from harness.engine.graph.patterns import kinds_of
from harness.engine.graph.recording import Watcher, record, record_with_gradients
from harness.engine.graph.steps import Buffer, Graph, Step, View
from harness.engine.graph.versions import Version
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


def version_of(
    reference: Callable[..., Any], inputs: Inputs, has_tf32: bool, backward: bool = False
) -> Version:
    """Returns the reference as it is to be counted, with every operator of a backward pass."""
    call = functools.partial(reference, *inputs)

    def recording(watcher: Watcher) -> Graph:
        if backward:
            return record(call, inputs, has_tf32, whole_calls=False, watcher=watcher)
        return record_with_gradients(call, inputs, has_tf32, watcher)

    return Version(recording, lambda: inputs, has_tf32, [])


def count_version(version: Version, backward: bool = False) -> Count:
    """Counts what the answer, or a change to an input, depends on.

    With `backward`, the forward pass that comes first has no FLOPs.
    """
    graph, patterns, costs = version.graph, version.patterns, version.costs
    if backward:
        costs = costs.without(graph.steps[: graph.forward_steps])
    outputs = [*graph.outputs, *graph.left_in_grad]
    given_bytes = storage_bytes(list(graph.tensors.values()))
    demand, written = _Regions(), _Regions()
    for view in outputs:
        # Returning an input, or a view of one, moves nothing.
        if not view.buffer.is_input:
            demand.add(view, view.bytes)
            written.add(view, view.bytes)
    live = _live_steps(graph.steps, costs, demand, written)
    doubts = [
        *(version.faults or ()),
        *graph.doubts,
        *(costs[step].doubt for step, _ in live if costs[step].doubt),
    ]
    read = demand.total(inputs_only=True)
    # What such a kernel fills looks as if it had been allocated and never written.
    if not read and any("empty" in step.name for step, _ in live):
        read = given_bytes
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
        link_bytes=round(sum(step.link_bytes for step in graph.steps)),
        estimated=bool(doubts),
        serial_products=_longest_chain([step for step, _ in reversed(live)], costs),
        serial_steps=_non_linear_chain([step for step, _ in reversed(live)], costs),
        special_functions=round(sum(_special(step, costs) * share for step, share in live)),
    )
    needs_data = any(costs[step].needs_data for step, _ in live)
    returned = {view.buffer for view in outputs if not view.buffer.is_input}
    held = given_bytes + sum(buffer.bytes for buffer in returned)
    return Count(
        work,
        held,
        tuple(dict.fromkeys(doubts)),
        needs_data,
        len(graph.steps),
        kinds_of(patterns),
        functools.partial(listing_of, graph, patterns, costs),
    )


def _longest_chain(steps: list[Step], costs: Costs) -> int:
    """Returns the most matrix products of which each needs the result of the one before."""
    depths: dict[Step | None, int] = {}
    for step in steps:
        before = max((depths.get(view.source, 0) for view in step.reads), default=0)
        depths[step] = before + (step.serial if costs[step].matrix_flops else 0)
    return max(depths.values(), default=0)


def _non_linear_chain(steps: list[Step], costs: Costs) -> int:
    """Returns the most times that a product's result goes through a non-linear step, in turn."""
    # For each step: that number so far, and whether a product has come since.
    reached: dict[Step | None, tuple[int, bool]] = {}
    for step in steps:
        depth, is_open = max(
            (reached.get(e.source, (0, False)) for e in step.reads), default=(0, False)
        )
        is_open |= bool(costs[step].matrix_flops)
        if is_open and step.name in NON_LINEAR:
            depth, is_open = depth + max(1, step.serial), False
        reached[step] = depth, is_open
    return max((depth for depth, _ in reached.values()), default=0)


def _special(step: Step, costs: Costs) -> float:
    """Returns its special functions. Those that a pattern has taken over are left out."""
    if step.name not in SPECIAL or not (step.vector_flops and step.reads):
        return 0
    return step.reads[0].elements * min(1, costs[step].vector_flops / step.vector_flops)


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
        if not share and not step.link_bytes:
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
