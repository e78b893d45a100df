"""Signs of waste that no pattern and no plan has removed, so that no tier is sure by mistake."""

from collections.abc import Iterator

from harness.core.figures import prefixed
from harness.core.work import Waste, Work
from harness.engine.graph.products import factors_of
from harness.engine.graph.sparsity import densities_of
from harness.engine.graph.steps import Step, View
from harness.engine.graph.versions import Version

# An operand is mostly zeros up to this density. ReLU's results and a causal mask have 0.5.
_MOST_DENSE = 0.26
# The floor is in doubt if this share of its matrix FLOPs multiplies by zero.
_AVOIDABLE_SHARE = 0.3
_LEAST_TIMES = 4  # the task's bytes, for an intermediate result
# A product that sums over this many is what tensor cores are for, however large its result.
_DEEP_PRODUCT = 64
_MOST_FOLLOWED, _MOST_NAMED = 8, 3


def waste_in(version: Version, work: Work) -> tuple[Waste, ...]:
    """Returns what a graph wastes. `work` is that of the floor, which may have been declared."""
    served = {
        step for each in version.patterns if each.is_slow or each.is_loop for step in each.steps
    }
    steps = [step for step in version.graph.live_steps() if step not in served]
    return (*_on_zeros(version, steps, work), *_too_large(steps, work))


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


def _too_large(steps: list[Step], work: Work) -> Iterator[Waste]:
    """Yields the largest result that is far larger than both the task and its own operands."""
    grown = [step for step in steps if _grows(step) and not step.writes[0].buffer.is_input]
    step = max(grown, key=lambda each: each.writes[0].bytes, default=None)
    if step and work.bytes and (size := step.writes[0].bytes) >= _LEAST_TIMES * work.bytes:
        said = (
            f"makes a {prefixed(size, 'B')} tensor, {size / work.bytes:.0f} times the task's bytes"
        )
        yield Waste(f"{place_of(step.line)} {said}", bytes=size)


def _grows(step: Step) -> bool:
    factors = factors_of(step)
    is_served = factors.k >= _DEEP_PRODUCT if factors else step.matrix_flops
    largest = max((each.value.distinct for each in step.reads), default=0)
    return not is_served and step.writes[0].elements >= 2 * largest
