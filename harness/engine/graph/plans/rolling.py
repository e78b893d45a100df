"""Writes a Python loop whose turns do not depend on each other as one batched turn.

Loops over heads, classes or samples leave the same steps once for each turn, on slices of the same
tensors. Their results are joined, added up, or written into the slices of one tensor.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.engine.graph.codegen.function import draws, function_text
from harness.engine.graph.codegen.program import Block, Program
from harness.engine.graph.codegen.text import listed
from harness.engine.graph.layouts import Layout, Probe
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.sparsity import is_zero
from harness.engine.graph.steps import Graph, Step, Value, View, in_order
from harness.engine.graph.tracing import At
from harness.engine.graph.versions import Version
from harness.engine.graph.whole_calls import WHOLE_CALLS
from harness.engine.internals import is_mutating, tree_leaves

_LEAST_TURNS = 3
# A loop may be there to save memory. No result of all its turns together is larger than these.
_MOST_BYTES, _MOST_CPU_BYTES = 2**33, 2**30

Turns = Sequence[View]  # the same tensor of each turn


def rolled(version: Version) -> Version | None:
    """Returns the graph with each such loop batched, unless a pattern serves a loop of it."""
    graph, count = version.graph, 0
    if not version.can_change or graph.has_backward or any(e.is_loop for e in version.patterns):
        return None
    program = version.new_program()
    writers = [
        *(functools.partial(_write_joined, each) for each in _joins(graph)),
        *(functools.partial(_write_added, each) for each in _sums(graph)),
        *(functools.partial(_write_assigned, each) for each in _assignments(graph)),
    ]
    for write in writers:
        with contextlib.suppress(Mismatch):
            write(program)
            count += 1
    return version.rewritten_as(program) if count else None


def _joins(graph: Graph) -> Iterator[Step]:
    return (step for step in graph.steps if step.name in ("cat", "stack") and step.writes)


def _write_joined(step: Step, program: Program) -> None:
    block, name = _Loop(program.graph, step.args[0]).write(program)
    result = step.writes[0]
    dim = step.argument(1, "dim", 0) % len(result.shape)
    text = f"{name}.movedim(0, {dim}).reshape({list(result.shape)}).to({result.dtype})"
    block.gives(result, block.let("joined", text), result.dtype)


def _sums(graph: Graph) -> Iterator[list[Step]]:
    """Yields each chain of additions of which only the total is read."""
    chains: dict[Step | None, list[Step]] = {}
    for step in graph.steps:
        is_plain = step.name == "add" and len(step.operands) == len(step.args) == 2
        if is_plain and not step.kwargs and not step.writes[0].buffer.is_input:
            total = step.args[0]
            goes_on = total.source in chains and total.value == total.source.writes[0].value
            is_own = goes_on and graph.sole_reader(total) is step
            chains[step] = [*(chains.pop(total.source) if is_own else []), step]
    return iter(chains.values())


def _write_added(chain: list[Step], program: Program) -> None:
    first, terms, result = chain[0].args[0], [step.args[1] for step in chain], chain[-1].writes[0]
    if (step := first.source) and step.name == "add" and step.args[1:] == (0,):
        first = step.args[0]  # Python's sum starts so
    try:
        loop, rest = _Loop(program.graph, [first, *terms]), None
    except Mismatch:
        loop, rest = _Loop(program.graph, terms), chain[0].args[0]
    if not result.dtype.is_floating_point or terms[0].shape != result.shape:
        raise Mismatch
    block, name = loop.write(program)
    text = f"{name}.to({result.dtype}).sum(0)"
    text += f" + {block.tensor(rest)}" if rest and not is_zero(rest) else ""
    block.gives(result, block.let("total", f"({text}).to({result.dtype})"), result.dtype)


def _assignments(graph: Graph) -> Iterator[list[Step]]:
    """Yields the copies into each tensor of the reference's own."""
    copies = defaultdict(list)
    for step in graph.steps:
        if step.name == "copy" and step.writes and not step.writes[0].buffer.is_input:
            copies[step.writes[0].buffer].append(step)
    return (steps for steps in copies.values() if steps[-1].writes[0].is_final)


def _write_assigned(copies: list[Step], program: Program) -> None:
    targets, pieces = [e.writes[0] for e in copies], [e.args[1] for e in copies]
    loop, first = _Loop(program.graph, pieces), targets[0].value
    is_undisturbed = [e.args[0].source for e in copies[1:]] == copies[:-1]
    if not is_undisturbed or first.shape != pieces[0].shape:
        raise Mismatch
    sides = ((side,) for side in zip(first.shape, first.strides, strict=True))
    offsets = Layout(first.offset, (((len(targets), _spacing(targets)),), *sides))
    block, name = loop.write(program)
    block.gives(targets[-1], block.let("filled", f"{name}.to({first.dtype})"), first.dtype, offsets)


class _Loop:
    """The first turn's steps behind some results. Raises Mismatch unless all turns are alike."""

    def __init__(self, graph: Graph, results: Turns) -> None:
        self._graph, self._results = graph, results
        self._steps: dict[Step, list[Step]] = {}  # of every turn, by the first one's
        self._operands: dict[Value, Turns] = {}  # that come from outside the loop
        if len(results) < _LEAST_TURNS or not _are_made_apart(results):
            raise Mismatch
        pending, seen = [results], set[Step]()
        while pending:
            turns = pending.pop()
            if not all(each.is_final and each.elements for each in turns):
                raise Mismatch
            if not _are_made_apart(turns):
                known = self._operands.setdefault(turns[0].value, turns)
                if [each.value for each in known] != [each.value for each in turns]:
                    raise Mismatch
            elif self._steps.get((steps := _makers(turns))[0]) != steps:
                if not seen.isdisjoint(steps):  # a turn reads what another has made
                    raise Mismatch
                seen.update(steps)
                self._steps[steps[0]] = steps
                pending += zip(*(each.operands for each in steps), strict=True)
        if any(each.source in seen for turns in self._operands.values() for each in turns):
            raise Mismatch
        self._require_worthwhile()

    def _require_worthwhile(self) -> None:
        largest = max(view.bytes for step in self._steps for view in step.writes)
        most = _MOST_CPU_BYTES if self._graph.device.type == "cpu" else _MOST_BYTES
        is_light = all(step.elementwise for step in self._steps)  # a compiler fuses those
        if is_light or largest * len(self._results) > most:
            raise Mismatch

    def write(self, program: Program) -> tuple[Block, str]:
        """Returns a block, and its variable that has each turn's result along a first dimension."""
        block = program.block(max(self._steps, key=lambda e: (e.matrix_flops, e.moved_bytes)))
        steps, every = in_order(self._steps), self._operands.values()
        text, _ = function_text(self._graph, (), steps, [*self._operands], [self._results[0].value])
        dims = tuple(None if _are_same(turns) else 0 for turns in every)
        if 0 not in dims:
            raise Mismatch
        operands = [block.tensor(e[0]) if _are_same(e) else _stacked(block, e) for e in every]
        turn, block.is_plain = program.name("turn"), False
        block.lines += text.replace("def reference(", f"def {turn}(", 1).splitlines()
        block.convolves = any(step.name == "convolution" for step in steps)
        return block, block.let("turns", f"torch.vmap({turn}, {dims})({listed(operands)})")


def _are_same(turns: Turns) -> bool:
    return all(each.value == turns[0].value for each in turns)


def _are_made_apart(turns: Turns) -> bool:
    return len({each.buffer for each in turns if each.source}) == len(turns)


def _makers(turns: Turns) -> list[Step]:
    """Returns the step that makes each, if all do the same and could do it as a batch."""
    steps = [each.source for each in turns if each.source]
    first, forms = steps[0], list(map(_form_of, turns, steps))
    is_pure = first.func and first.name not in WHOLE_CALLS and not is_mutating(first.func)
    if not is_pure or draws(first) or forms.count(forms[0]) < len(forms):
        raise Mismatch
    return steps


def _form_of(view: View, step: Step) -> object:
    """Returns a key that is equal for the same view of what the same call makes."""
    leaves = tree_leaves((step.args, step.kwargs))
    arguments = [(e.shape, e.dtype) if isinstance(e, View) else e for e in leaves]
    place = [each.buffer for each in step.writes].index(view.buffer)
    views = [_geometry(each) for each in (view, step.writes[place])]
    return step.func, step.fill, arguments, place, views, view.value.offset


def _geometry(view: View) -> tuple[object, ...]:
    return view.shape, view.value.strides, view.dtype, view.value.lazily


def _spacing(turns: Turns) -> int:
    """Returns how far apart the turns' slices of one tensor lie, if that is always the same."""
    first, by = turns[0], turns[1].value.offset - turns[0].value.offset
    for at, each in enumerate(turns):
        is_alike = each.buffer is first.buffer and _geometry(each) == _geometry(first)
        if by <= 0 or not is_alike or each.value.offset != first.value.offset + at * by:
            raise Mismatch
    return by


def _stacked(block: Block, turns: Turns) -> str:
    """Returns source for the turns' operands along a first dimension, as a view if it can."""
    with contextlib.suppress(Mismatch):
        _spacing(turns)
        probe = Probe(*turns[0].shape or [1], sparse=True)
        every = [block.locate(probe, At(each, probe.whole())) for each in turns]
        first, by = every[0].layout, every[1].layout.offset - every[0].layout.offset
        expected = (Layout(first.offset + at * by, first.axes) for at in range(len(turns)))
        if list(map(every[0].along, expected)) == every:
            axes = ((len(turns), by),), *first.axes[: len(turns[0].shape)]
            return every[0].along(Layout(first.offset, axes)).tensor(turns[0].dtype)
    if len({each.source for each in turns}) > 1:
        raise Mismatch
    return f"torch.stack([{listed([block.tensor(each) for each in turns])}])"
