"""Signs of waste that no pattern and no plan has removed, so that no tier is sure by mistake."""

import dataclasses
import math
from collections.abc import Iterator

from harness.core.figures import prefixed
from harness.core.work import Waste, Work
from harness.engine.graph.plans.model import floor_parts_us
from harness.engine.graph.products import factors_of
from harness.engine.graph.sparsity import densities_of
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.versions import Version

# An operand is mostly zeros up to this density. ReLU's results and a causal mask have 0.5.
_MOST_DENSE = 0.26
# The floor is in doubt if this share of its matrix FLOPs multiplies by zero.
_AVOIDABLE_SHARE = 0.3
_LEAST_TIMES = 4  # the task's bytes, for an intermediate result
_LEAST_WINDOWS = 0.75  # of the task's bytes
# A product that sums over this many is what tensor cores are for, however large its result.
_DEEP_PRODUCT = 64
_MOST_FOLLOWED, _MOST_NAMED = 8, 3


def waste_in(version: Version, work: Work) -> tuple[Waste, ...]:
    """Returns what a graph wastes. `work` is that of the floor, which may have been declared."""
    served = {
        step for each in version.patterns if each.is_slow or each.is_loop for step in each.steps
    }
    graph, steps = version.graph, []
    for step in reversed(graph.live_steps()):
        readers = {each for view in step.writes for each in graph.readers_of(view)}
        # A mask or a bias that only a pattern reads is that pattern's to work out.
        if step in served or (step.elementwise and readers and readers <= served):
            served.add(step)
        else:
            steps.append(step)
    in_floor = *_on_zeros(version, steps, work), *_too_wide(graph, work)
    return *in_floor, *([*_too_large(steps, work)] or _windows_copied(graph, work))


def place_of(line: str) -> str:
    """Returns FILE:LINE in words."""
    file, _, number = line.rpartition(":")
    return f"line {number} of {file}" if file else "the reference"


def _on_zeros(version: Version, steps: list[Step], work: Work) -> Iterator[Waste]:
    graph, costs, by_structure = version.graph, version.costs, densities_of(version.graph)

    def density(view: View) -> float:
        return min(by_structure[view.source], version.densities.get(view, 1.0))

    def kept_of_result(product: Step) -> float:
        """Returns the density of a mask that the product's result is only multiplied by."""
        view = product.writes[0]
        for _ in range(_MOST_FOLLOWED):
            if (step := graph.sole_reader(view)) is None:
                break
            factors = factors_of(step)
            others = [each for each in step.reads if each.buffer is not view.buffer]
            weighs = step.name == "mul" or (factors and 1 in (factors.m, factors.n))
            if weighs and others and density(others[-1]) <= _MOST_DENSE:
                return density(others[-1])
            if not step.elementwise:
                break
            view = step.writes[0]
        return 1.0

    shares = {
        step: min(density(factors.left), density(factors.right), kept_of_result(step))
        for step in steps
        if (factors := factors_of(step))
    }
    wasted = {e: costs[e].matrix_flops * (1 - n) for e, n in shares.items() if n <= _MOST_DENSE}
    whole = sum(costs[step].matrix_flops for step in graph.live_steps())
    avoidable, counted = sum(wasted.values()), sum(work.matrix_flops.values())
    if wasted and whole - avoidable < (1 - _AVOIDABLE_SHARE) * min(whole, counted):
        largest = sorted(wasted, key=wasted.__getitem__, reverse=True)
        lines = list(dict.fromkeys(place_of(step.line) for step in largest))[:_MOST_NAMED]
        said = f"{avoidable / whole:.0%} of the matrix FLOPs multiply by zeros"
        yield Waste(f"{said}, in {' and '.join(lines)}", raises_floor=True)


def _too_wide(graph: Graph, work: Work) -> Iterator[Waste]:
    """Yields fp32 products that set the floor of a task whose data and answers have 16 bits."""
    given = [each for each in graph.inputs if each.dtype.is_floating_point]
    largest = sorted(given, key=lambda each: -each.distinct)[:1]
    ends = [*largest, *(each.value for each in graph.outputs)]
    is_narrow = all(each.dtype.itemsize <= 2 for each in ends if each.dtype.is_floating_point)
    products = [step for step in graph.steps if step.precision == "fp32" and factors_of(step)]
    narrow = {name: flops for name, flops in work.matrix_flops.items() if name != "fp32"}
    without_us = max(floor_parts_us(dataclasses.replace(work, matrix_flops=narrow)))
    is_bound = without_us < (1 - _AVOIDABLE_SHARE) * max(floor_parts_us(work))
    if given and is_narrow and products and is_bound:
        where = place_of(max(products, key=lambda step: step.matrix_flops).line)
        said = "in fp32, which sets the floor, though the task's data and answers have 16 bits"
        yield Waste(f"{where} multiplies {said}", raises_floor=True)


def _too_large(steps: list[Step], work: Work) -> Iterator[Waste]:
    """Yields the largest result that is far larger than both the task and its own operands."""
    # One that is no larger than a deep product's result adds little to what that needs anyway.
    needed = max((e.writes[0].elements for e in steps if _is_deep_product(e)), default=0)
    grown = [step for step in steps if _grows(step) and step.writes[0].elements > needed]
    step = max(grown, key=lambda each: each.writes[0].bytes, default=None)
    if step and work.bytes and (size := step.writes[0].bytes) >= _LEAST_TIMES * work.bytes:
        said = (
            f"makes a {prefixed(size, 'B')} tensor, {size / work.bytes:.0f} times the task's bytes"
        )
        yield Waste(f"{place_of(step.line)} {said}", bytes=size)


def _windows_copied(graph: Graph, work: Work) -> Iterator[Waste]:
    """Yields overlapping windows that are copied for a product, where a mask or strides may do."""
    copies = [
        step
        for step in graph.live_steps()
        if _overlaps(step) and any(each.matrix_flops for each in graph.readers_of(step.writes[0]))
    ]
    size = sum(step.writes[0].bytes for step in copies)
    if work.bytes and size >= _LEAST_WINDOWS * work.bytes:
        where = place_of(max(copies, key=lambda step: step.writes[0].bytes).line)
        yield Waste(f"{where} copies overlapping windows, {prefixed(size, 'B')} in all", bytes=size)


def _overlaps(step: Step) -> bool:
    """Returns whether it copies slices or windows of one tensor that share many elements."""
    if step.name not in ("cat", "stack", "clone") or len({e.buffer for e in step.reads}) != 1:
        return False
    unbroadcast = sum(math.prod(size for _, size in each.value.runs) for each in step.reads)
    first = step.reads[0]
    is_tiled = len(step.reads) > 1 and len({each.region for each in step.reads}) == 1
    return not is_tiled and unbroadcast * first.dtype.itemsize > 1.5 * first.buffer.bytes


def _is_deep_product(step: Step) -> bool:
    factors = factors_of(step)
    return factors.k >= _DEEP_PRODUCT if factors else bool(step.matrix_flops)


def _grows(step: Step) -> bool:
    sizes = [each.value.distinct for each in step.reads]
    given = sum(sizes) if step.name in ("cat", "stack") else max(sizes, default=0)
    return not step.writes[0].buffer.is_input and step.writes[0].elements >= 2 * given
