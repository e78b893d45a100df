"""A graph as Python source, in which some steps' results come from other code.

Only what the answer needs is written, so the steps that a pattern replaces fall away by themselves.
"""

import graphlib
import heapq
import math
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.codegen.text import (
    Code,
    Located,
    called,
    cloned,
    listed,
    literal,
    permuted,
    spelled,
    step_text,
)
from harness.engine.graph.evaluating import evaluate
from harness.engine.graph.layouts import Layout, Probe
from harness.engine.graph.lines import ORIGINS
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Buffer, Graph, State, Step, Value, View
from harness.engine.graph.tracing import At, Source, by_stride, copied_operand, copies, source_of
from harness.engine.internals import tree_leaves

# Beyond this many points a Probe is sparse, and so does not follow elements through gathers.
_LONGEST_PROBE = 2**18
_MOST_COMPARED = 4096
# More reads of values in Python than this are those of a loop.
MOST_READS = 8
_OTHER_VALUES = "this was written for other values"
_IMPORTS = """\
# The reference, rewritten. `prepare` is not timed, and `run` is. It takes the task's tensors.
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, flex_attention as flex, sdpa_kernel

aten = torch.ops.aten
"""


@dataclass(frozen=True)
class _Substitute:
    """A variable that holds a buffer's values, in an order and a dtype of its own."""

    block: "Block"
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    unit: torch.dtype  # of the elements that the offsets count
    positions: Layout  # from an offset in the buffer to a position in the variable

    def layout_of(self, probe: Probe, at: At) -> Layout | None:
        return probe.fit(self.positions.at([at.offsets]).expand_as(at.flat))


@dataclass(eq=False)
class Block:
    """Some lines of the timed call, or of the set-up before it."""

    program: "Program"
    position: int
    is_setup: bool = False
    is_plain: bool = True  # it has nothing that a compiler could fuse
    convolves: bool = False
    lines: list[str] = field(default_factory=list)
    needs: list["Block | State"] = field(default_factory=list)

    def let(self, stem: str, text: str) -> str:
        name = self.program.name(stem)
        self.lines.append(f"{name} = {text}")
        return name

    def setup(self) -> "Block":
        """Returns a block of the set-up, for what depends on no input's values."""
        self.needs.append(block := Block(self.program, self.position, is_setup=True))
        return block

    def for_mask(self, is_constant: bool) -> "Block":
        """Returns the block in which to build a mask.

        One that seems constant may have been built from values that Python had read.
        """
        has_read = not all(view.constant for view in self.program.graph.host_reads)
        return self.setup() if is_constant and not has_read else self

    def tensor(self, view: View) -> str:
        if view.is_final and not self.is_setup and self.program.comes_from_substitute(view):
            return self.converted(view, view.dtype)
        return self.as_recorded(view)

    def as_recorded(self, view: View) -> str:
        if part := self.program.parts.get((view.value, view.source)):
            self.needs.append(part[0])
            return part[1]
        self.needs.append((view.buffer, view.source))
        return self.program.spelled(view.value, self.is_setup)

    def converted(self, view: View, dtype: torch.dtype) -> str:
        """Returns source for it in a dtype, from before any copy or widening that led to it."""
        if not view.elements:
            return f"{self.as_recorded(view)}.to({dtype})"
        probe = Probe(*view.shape or [1], sparse=sum(view.shape) > _LONGEST_PROBE)
        whole = self.locate(probe, At(view, probe.whole()))
        return whole.only(*range(len(view.shape))).tensor(dtype)

    def locate(self, probe: Probe, at: At, scaled: bool = False) -> Located:
        """Finds elements in the earliest tensor that has them. `scaled` looks past factors."""
        graph = self.program.graph
        for each, factor in copies(
            graph, at, scaled, self.program.narrows, gathers=not probe.is_sparse
        ):
            substitute = self.program.substitutes.get(each.view.state)
            if substitute and substitute.unit == each.view.dtype and not self.is_setup:
                layout = substitute.layout_of(probe, each)
                if layout and layout.nested_in(math.prod(substitute.shape)):
                    self.needs.append(substitute.block)
                    return Located(
                        substitute.name, substitute.shape, substitute.dtype, layout, factor
                    )
        source = source_of(graph, probe, at, scaled)
        if source is None:
            raise Mismatch(f"{at.view.description} is laid out irregularly")
        return self.located(source)

    def located(self, source: Source) -> Located:
        view, order = source.view, source.order
        shape = tuple(view.shape[dim] for dim in order)
        text = permuted(self.as_recorded(view), order)
        return Located(text, shape, view.dtype, source.layout, source.factor)

    def gives(
        self, view: View, name: str, dtype: torch.dtype, offsets: Layout | None = None
    ) -> None:
        """Lets a variable stand for all of the view's buffer.

        Its dimensions are the axes of `offsets` or, without those, the view's own.
        """
        sides = zip(view.shape, view.value.strides, strict=True)
        offsets = offsets or Layout(view.value.offset, tuple((side,) for side in sides))
        runs = [run for axis in offsets.axes for run in axis if run[0] > 1]
        own = [math.prod(size for size, _ in runs[index + 1 :]) for index in range(len(runs))]
        ordered = sorted(zip(runs, own, strict=True), key=lambda each: -each[0][1])
        span = view.buffer.bytes // view.dtype.itemsize
        for (size, stride), _ in ordered:
            span = stride if size * stride == span else 0
        if span != 1 or offsets.offset:
            raise Mismatch(f"its result is only a part of {view.description}")
        positions = Layout(0, (tuple((size, stride) for (size, _), stride in ordered),))
        substitute = _Substitute(self, name, tuple(offsets.sizes), dtype, view.dtype, positions)
        self.program.substitutes[view.buffer, view.source] = substitute

    def gives_part(self, view: View, name: str) -> None:
        """Lets a variable stand for one view of a buffer, which nothing writes to afterwards."""
        self.program.parts[view.value, view.source] = self, name


class Program:
    def __init__(self, graph: Graph, device: torch.device, keeps_roundings: bool = False) -> None:
        """Unless it `keeps_roundings`, a cast of a substitute to 16 bits or more may fall away."""
        self.graph, self.device, self.narrows = graph, device, not keeps_roundings
        self.substitutes: dict[State, _Substitute] = {}
        self.parts: dict[tuple[Value, Step | None], tuple[Block, str]] = {}
        self.held: dict[str, Any] = {}  # the arguments of `prepare`
        self.steps: set[Step] = set()  # those that are written as they were recorded
        self.is_plain, self.convolves = True, False
        self.source = ""
        self.differentiated: list[str] = []  # the inputs that the call takes gradients for
        self._counts: Counter[str] = Counter()
        self._names = {value: f"x{index}" for index, value in enumerate(graph.inputs)}
        self._inputs = set(graph.inputs)
        self._origins: dict[int, str] = {}  # the reference's line for each of the source's
        self._checks: list[Block] = []
        self._blocks: dict[tuple[object, bool], Block] = {}

    @property
    def replaced_lines(self) -> list[str]:
        """The reference's line of each step that other code stands for."""
        steps = (step for _, step in (*self.substitutes, *self.parts))
        return [step.line for step in steps if step]

    def name(self, stem: str) -> str:
        self._counts[stem] += 1
        return stem if self._counts[stem] == 1 else f"{stem}{self._counts[stem]}"

    def block(self, step: Step) -> Block:
        return Block(self, step.index)

    def require_same(self, view: View) -> None:
        """Makes the timed call take these values to the host, and refuse others."""
        if view.elements > _MOST_COMPARED:
            raise Mismatch("the reference works on its inputs' values in Python")
        block = Block(self, view.source.index if view.source else 0)
        values = literal(evaluate(self.graph, view).tolist())
        text = "torch.compiler.disable(lambda tensor: tensor.tolist())"
        read = block.setup().let("on_the_host", text)
        block.lines.append(f"assert {read}({block.tensor(view)}) == {values}, {_OTHER_VALUES!r}")
        self._checks.append(block)

    def comes_from_substitute(self, view: View | None) -> bool:
        while view and view.source:
            if (view.buffer, view.source) in self.substitutes:
                return True
            view = copied_operand(view.source, self.narrows)
        return False

    def spelled(self, value: Value, is_setup: bool) -> str:
        """Returns source for a tensor: a variable, or a view of one."""
        return spelled(self.graph, value, lambda each: self._name_of(each, is_setup))

    def _name_of(self, value: Value, is_setup: bool) -> str | None:
        maker = self.graph.makers.get(value)
        if maker and not maker.writes:
            return None
        if value not in self._names:
            self._names[value] = self.name("t" if maker else "held")
        if not maker and (is_setup or value not in self._inputs):
            if self.graph.tensors[value].is_meta and self.device.type != "meta":
                raise Mismatch("it was recorded without the values of a constant")
            self.held[self._names[value]] = self.graph.tensors[value]
        return self._names[value]

    def finish(self, copied: Container[View] = ()) -> None:
        """Writes the source of `prepare`, which takes the device and `held`.

        The outputs that are `copied` get memory of their own.
        """
        graph = self.graph
        last = Block(self, len(graph.steps))
        detach = ".detach()" if self.differentiated else ""

        def output(view: View) -> Code:
            text = last.tensor(view) + detach
            return Code(cloned(text) if view in copied else text)

        leaves = [output(e) if isinstance(e, View) else e for e in tree_leaves(graph.answer)]
        last.lines.append(f"return {called('', leaves, {})[1:-1]},")
        last.needs += [(e, e.writer) for e in graph.bases if e.is_input and e.writer]
        last.needs += self._checks
        blocks = self._in_order(last)
        self.is_plain = all(each.is_plain or each.is_setup for each in blocks)
        self.convolves = any(each.convolves for each in blocks)
        inputs = [f"x{i}" for i in range(len(graph.inputs))]
        lines = [*_IMPORTS.splitlines(), "", "", f"def prepare({listed(['device', *self.held])}):"]
        lines += [f"    {line}" for each in blocks if each.is_setup for line in each.lines]
        lines += ["", *["    @torch.enable_grad()"] * bool(self.differentiated)]
        lines.append(f"    def run({', '.join(inputs)}):")
        lines += [f"        {x} = {x}.detach().requires_grad_()" for x in self.differentiated]
        for block in (each for each in blocks if not each.is_setup):
            origin = graph.steps[min(block.position, len(graph.steps) - 1)] if graph.steps else None
            for line in block.lines:
                lines.append(f"        {line}")
                self._origins[len(lines)] = origin.line if origin else ""
        self.source = "\n".join([*lines, "", "    return run", ""])

    def function(self) -> Callable[..., tuple[Any, ...]]:
        """Runs the set-up. Its result takes the task's tensors, and gives the answer's parts."""
        names: dict[str, Any] = {ORIGINS: self._origins}
        exec(compile(self.source, "<rewritten>", "exec"), names)
        run: Callable[..., Any] = names["prepare"](self.device, **self.held)
        return run

    def _in_order(self, last: Block) -> list[Block]:
        """Orders the blocks as recorded, as far as each comes after those that it needs."""
        needed: dict[Block, list[Block]] = {}
        pending = [last]
        while pending:
            if (block := pending.pop()) not in needed:
                others = (self._block_for(each, block.is_setup) for each in block.needs)
                needed[block] = list(filter(None, others))
                pending += needed[block]
        sorter, ordered = graphlib.TopologicalSorter(needed), list[Block]()
        ready: list[tuple[int, int, Block]] = []
        numbers = {block: -number for number, block in enumerate(needed)}
        try:
            sorter.prepare()
        except graphlib.CycleError:
            raise Mismatch("a pattern needs its own result") from None
        while sorter.is_active():
            for block in sorter.get_ready():
                heapq.heappush(ready, (block.position, numbers[block], block))
            ordered.append(heapq.heappop(ready)[2])
            sorter.done(ordered[-1])
        return ordered

    def _block_for(self, need: Block | State, is_setup: bool) -> Block | None:
        if isinstance(need, Block):
            return need
        buffer, step = need
        if step is None:
            return None
        is_replaced = need in self.substitutes and not is_setup
        key = need if is_replaced else step, is_setup
        if key not in self._blocks:
            block = self._blocks[key] = Block(self, step.index, is_setup, is_plain=False)
            if is_replaced:
                self._write_whole(block, buffer, step)
            else:
                self._write_step(block, step)
        return self._blocks[key]

    def _write_whole(self, block: Block, buffer: Buffer, step: Step) -> None:
        """Copies a substitute into the recorded layout, for steps that write to it."""
        whole = self.graph.bases[buffer][0]
        name, order = self.spelled(whole, False), by_stride(whole)
        probe = Probe(*whole.shape or [1], sparse=True)
        at = At(View(whole, step, False), probe.whole())
        substitute = self.substitutes[buffer, step]
        layout = substitute.layout_of(probe, at)
        if layout is None or substitute.unit != whole.dtype:
            raise Mismatch(f"{at.view.description} is laid out irregularly")
        block.needs.append(substitute.block)
        located = Located(substitute.name, substitute.shape, substitute.dtype, layout)
        text = located.only(*range(len(whole.shape))).tensor(whole.dtype)
        if buffer.is_input:
            block.lines.append(f"{name}.copy_({text})")
            return
        text = cloned(permuted(text, order))
        block.lines.append(f"{name} = {permuted(text, sorted(order, key=order.__getitem__))}")

    def _write_step(self, block: Block, step: Step) -> None:
        if not block.is_setup:
            self.steps.add(step)
            block.convolves = step.name == "convolution"
        block.lines.append(
            step_text(
                self.graph,
                step,
                block.tensor,
                lambda each: self.spelled(each.value, block.is_setup),
            )
        )
