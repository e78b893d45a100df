"""What an expert does to any graph: merges products, chooses layouts, and avoids updates."""

import dataclasses
from collections import defaultdict

from harness.engine.graph.codegen.function import draws
from harness.engine.graph.codegen.program import Program
from harness.engine.graph.codegen.text import (
    Code,
    called,
    in_row_major,
    listed,
    operator_of,
    permuted,
)
from harness.engine.graph.layouts import Probe
from harness.engine.graph.products import EIGHT_BIT, Factors, factors_of
from harness.engine.graph.steps import Buffer, Step, View
from harness.engine.graph.tracing import At, by_stride, copied_operand, source_of
from harness.engine.graph.versions import Version
from harness.engine.internals import is_mutating, tree_leaves

BATCH, ROWS, COLUMNS = range(3)
# Joining the weights takes a copy, so the shared operand must save this many times their bytes.
_LEAST_SAVING = 4
# A product gets a layout of its own only if its operands are this share of the traffic.
_NOTABLE_SHARE = 0.02
_DEFAULTED = ("layout", "pin_memory")  # one spelling of an operator gives these, and another not
_REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min")
_ALIGNMENT = 8  # elements


def without_updates(version: Version) -> Version | None:
    """Returns the graph with each in-place operator on a result of its own as a pure one."""
    program, count = version.new_program(), 0
    replaced = {step for each in version.patterns if each.is_slow for step in each.steps}
    for step in version.graph.live_steps():
        if step in replaced or not (step.elementwise and step.fill is None and step.name != "copy"):
            continue
        result = step.writes[0]
        is_whole = result.elements * result.dtype.itemsize == result.buffer.bytes
        if is_mutating(step.func) and is_whole and result.shape and not result.buffer.is_input:
            block = program.block(step)
            text = called(operator_of(step, in_place=False), step.args, step.kwargs, block.tensor)
            block.gives(result, block.let("y", f"{text}.to({result.dtype})"), result.dtype)
            block.is_plain, count = False, count + 1
    return version.rewritten_as(program) if count else None


def without_repeats(version: Version) -> Version | None:
    """Returns the graph with each result that is worked out twice as the first of them."""
    graph, program = version.graph, version.new_program()
    first: dict[object, Step] = {}
    same: dict[Buffer, Buffer] = {}

    def key_of(view: View) -> object:
        buffer = same.get(view.buffer, view.buffer)
        return dataclasses.replace(view.value, buffer=buffer), view.buffer.is_input and view.source

    for step in graph.live_steps():
        views = (*step.operands, *step.writes)
        if draws(step) or not all(e.is_final and e.elements for e in views) or step.func is None:
            continue
        options = {name: each for name, each in step.kwargs.items() if name not in _DEFAULTED}
        leaves = [
            key_of(e) if isinstance(e, View) else e for e in tree_leaves((step.args, options))
        ]
        forms = [(each.shape, each.value.strides, each.dtype) for each in step.writes]
        key = step.func, step.fill, *((type(e), e) for e in leaves), *forms
        earlier = first.setdefault(key, step)
        for own, other in zip(step.writes, earlier.writes, strict=True):
            if earlier is not step and not graph.returns(own):
                block, same[own.buffer] = program.block(step), other.buffer
                block.gives(own, block.let("same", block.tensor(other)), own.dtype)
    return version.rewritten_as(program) if same else None


def merged(version: Version) -> Version | None:
    """Returns the graph with the products that share an operand as one."""
    groups = [each for each in _sharing(version) if len(each) > 1]
    program = version.new_program()
    for group in groups:
        _write_together(program, group, is_transposed=False)
    return version.rewritten_as(program) if groups else None


def laid_out(version: Version) -> Version | None:
    """Returns the graph with its products and reductions in the layouts that their kernels want.

    A product gives its result transposed, which costs it nothing, where its columns become another
    product's batch, or where their number is odd and would misalign each row. A reduction gives
    its result in the order of its operand, since a compiler reads in the order that it writes.
    """
    graph, program = version.graph, version.new_program()
    least = _NOTABLE_SHARE * sum(step.moved_bytes for step in graph.steps)
    batched = [
        each
        for each in _products(version)
        if min(each.batch, each.m, each.k, each.n) > 1
        and each.step.moved_bytes > least
        and _has_batch_innermost(version, each)
    ]
    behind = {step for each in batched for step in _products_behind([each.left, each.right])}
    behind |= {
        each.step
        for each in _products(version)
        if each.n % _ALIGNMENT
        and not (each.m % _ALIGNMENT or each.k % _ALIGNMENT)
        and each.n > each.m
        and each.batch == 1
        and each.step.moved_bytes > least
    }
    for group in _sharing(version):
        if behind.intersection(each.step for each in group):
            _write_together(program, group, is_transposed=True)
    for factors in batched:
        _write_batched(program, factors)
    reductions = [each for each in graph.live_steps() if each.moved_bytes > least]
    reductions = list(filter(_reduces_across, reductions))
    for step in reductions:
        _write_reduction(program, step)
    return version.rewritten_as(program) if behind or reductions else None


def _products(version: Version) -> list[Factors]:
    """Returns the products that are no part of a larger pattern."""
    alone = (each.steps[0] for each in version.patterns if len(each.steps) == 1)
    products = filter(None, map(factors_of, alone))
    return [e for e in products if e.step.precision not in EIGHT_BIT and not e.step.kwargs]


def _sharing(version: Version) -> list[list[Factors]]:
    """Groups the plain products by their left operand, where merging them pays."""
    by_operand: dict[object, list[Factors]] = defaultdict(list)
    for each in _products(version):
        if len(each.left.shape) == len(each.right.shape) == 2:
            by_operand[_origin(each.left), each.left.shape, each.right.dtype].append(each)
    groups = []
    for group in by_operand.values():
        saved = (len(group) - 1) * group[0].left.bytes
        pays = saved > _LEAST_SAVING * sum(each.right.bytes for each in group)
        groups += [group] if pays else [[each] for each in group]
    return groups


def _origin(view: View) -> object:
    """Returns a key that is equal for the same elements, also if each use widens them again."""
    step = view.source
    source = copied_operand(step) if step and step.name == "_to_copy" else None
    if step and source and source.value.strides == step.writes[0].value.strides:
        return _origin(source), view.value.strides, view.value.offset
    return view.value, view.source


def _write_together(program: Program, group: list[Factors], is_transposed: bool) -> None:
    block = program.block(group[0].step)
    block.is_plain, x = False, block.tensor(group[0].left)
    weights = [f"{block.tensor(each.right)}.mT" for each in group]
    joined = f"torch.cat([{listed(weights)}])" if len(group) > 1 else weights[0]
    whole = block.let("y", f"({joined} @ {x}.mT).mT" if is_transposed else f"{x} @ {joined}.mT")
    start = 0
    for each in group:
        own = program.block(each.step)
        own.needs.append(block)
        text = f"{whole}[:, {start}:{start + each.n}]"
        text += f" + {own.tensor(each.addend)}" if each.addend else ""
        result, start = each.step.result, start + each.n
        own.gives(result, own.let("part", text), result.dtype)


def _operands(factors: Factors) -> list[tuple[Probe, At]]:
    left = Probe(factors.batch, factors.m, factors.k, sparse=True)
    right = Probe(factors.batch, factors.k, factors.n, sparse=True)
    return [
        (left, factors.left_at(*left.coordinates)),
        (right, factors.right_at(*right.coordinates)),
    ]


def _has_batch_innermost(version: Version, factors: Factors) -> bool:
    sources = [source_of(version.graph, *each) for each in _operands(factors)]
    innermost = (e is not None and any(by == 1 for _, by in e.layout.axes[BATCH]) for e in sources)
    return factors.addend is None and any(innermost)


def _products_behind(views: list[View]) -> set[Step]:
    """Returns the products whose results reach these tensors through elementwise steps alone."""
    products, seen, pending = set[Step](), set[Step](), list(views)
    while pending:
        step = pending.pop().source
        if step is None or step in seen:
            continue
        seen.add(step)
        if factors_of(step):
            products.add(step)
        elif step.elementwise:
            pending += (e for e in step.reads if e.value.distinct == step.writes[0].elements)
    return products


def _write_batched(program: Program, factors: Factors) -> None:
    """Keeps each operand's rows and columns in the order that they have, which a product takes."""
    block, texts = program.block(factors.step), []
    for probe, at in _operands(factors):
        located = block.locate(probe, at)
        is_turned = located.layout.along(ROWS, 1) < located.layout.along(COLUMNS, 1)
        axes = (BATCH, COLUMNS, ROWS) if is_turned else (BATCH, ROWS, COLUMNS)
        ordered = located.only(*axes)
        text = in_row_major(ordered.tensor(at.view.dtype), ordered.layout.sizes)
        texts.append(f"{text}.mT" if is_turned else text)
    result = factors.step.result
    block.is_plain, name = False, block.let("y", f"torch.bmm({listed(texts)})")
    block.gives(result, name, result.dtype)


def _kept_dims(reduction: Step) -> list[int]:
    count, dims = len(reduction.args[0].shape), reduction.argument(1, "dim")
    reduced = {dim % count for dim in ([dims] if isinstance(dims, int) else dims)}
    return [dim for dim in range(count) if dim not in reduced]


def _reduces_across(step: Step) -> bool:
    """Returns whether it is a reduction that keeps its operand's innermost axis, further out."""
    if step.name not in _REDUCTIONS or not isinstance(step.argument(1, "dim"), int | list):
        return False
    operand = step.args[0]
    long = [dim for dim in by_stride(operand.value) if operand.shape[dim] > 1]
    kept = [dim for dim in _kept_dims(step) if dim in long] if long else []
    return bool(kept) and long[-1] in kept[:-1] and step.writes[0].elements > 1


def _write_reduction(program: Program, step: Step) -> None:
    block, operand, result = program.block(step), step.args[0], step.writes[0]
    kept = _kept_dims(step)
    order = [dim for dim in by_stride(operand.value) if dim in kept]
    reduced = [dim for dim in range(len(operand.shape)) if dim not in kept]
    name = {"max": "amax", "min": "amin"}.get(step.name, step.name)
    turned = Code(permuted(block.tensor(operand), [*order, *reduced]))
    text = called(f"torch.{name}", [turned, list(range(-len(reduced), 0))], step.kwargs)
    text = in_row_major(text, [operand.shape[dim] for dim in order])
    text = permuted(text, [order.index(dim) for dim in kept])
    block.is_plain = False
    block.gives(result, block.let("y", f"{text}.reshape({list(result.shape)})"), result.dtype)
