"""What a reference did: steps that read and write views of buffers.

Only the recorder changes any of it. All that is worked out later is kept beside the graph.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.obstacles import Obstacle
from harness.engine.internals import tree_leaves


@dataclass(frozen=True, eq=False)
class Buffer:
    bytes: int
    is_input: bool
    # The narrowest type that holds its information, which widening does not change.
    precision: str | None
    constant: bool = False  # it depends on no input's values
    writer: "Step | None" = None


@dataclass(frozen=True)
class Value:
    """A tensor, as where its elements lie in a buffer."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    lazily: tuple[bool, bool] = (False, False)  # conjugated, negated

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """Its strides and sizes, merged where they touch, and without broadcasts."""
        merged: list[tuple[int, int]] = []
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if merged and stride == math.prod(merged[-1]):
                merged[-1] = merged[-1][0], merged[-1][1] * size
            elif stride and size > 1:
                merged.append((stride, size))
        return tuple(merged)

    @property
    def distinct(self) -> int:
        # Windows overlap, so there are no more elements than lie between the first and the last.
        span = 1 + sum(stride * (size - 1) for stride, size in self.runs)
        return min(math.prod(size for _, size in self.runs), span, self.elements)


@dataclass(frozen=True, eq=False)
class View:
    """A Value at one moment. Its buffer may be written again later."""

    value: Value
    source: "Step | None"  # the last step that wrote the buffer
    constant: bool
    share: float = 1  # of it that the step reads

    @property
    def buffer(self) -> Buffer:
        return self.value.buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def elements(self) -> int:
        return self.value.elements

    @property
    def bytes(self) -> int:
        return self.value.distinct * self.dtype.itemsize

    @property
    def region(self) -> object:
        """A key that is equal for views of the same elements."""
        return self.value.offset, self.dtype.itemsize, *self.value.runs

    @property
    def state(self) -> "State":
        return self.buffer, self.source

    @property
    def description(self) -> str:
        """Names it in a message."""
        sizes = f"the tensor {list(self.shape)}"
        return f"{sizes} from {self.source.line}" if self.source else f"{sizes} among the inputs"

    @property
    def is_final(self) -> bool:
        return self.source is self.buffer.writer

    def seen_as(self, value: Value) -> "View":
        """Returns another view of its buffer, at the same moment."""
        return dataclasses.replace(self, value=value, share=1)


@dataclass(frozen=True, eq=False)
class Step:
    name: str  # without the underscore of an in-place operator
    func: Any
    # With Views in the place of tensors.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    index: int = 0
    reads: list[View] = field(default_factory=list)
    writes: list[View] = field(default_factory=list)  # none if it only makes a view
    elementwise: bool = False
    fill: Any = None  # the one value that it writes everywhere
    sized_by_data: bool = False
    vector_flops: float = 0
    matrix_flops: float = 0
    precision: str = ""  # of the floor
    runs_in: str = ""  # the precision of its matrix work, as it is written
    serial: int = 0  # matrix products within it, of which each needs the one before
    write_share: float = 1
    link_bytes: float = 0  # that a collective sends
    doubt: str = ""
    needs_data: bool = False
    line: str = ""  # FILE:LINE. In a backward pass, that of the forward step
    is_backward: bool = False
    forward: "Step | None" = None  # the step whose gradient it works on

    @property
    def operands(self) -> list[View]:
        return views_in([self.args, self.kwargs])

    @property
    def moved_bytes(self) -> float:
        """What it reads and writes, if it goes to memory for all of it."""
        if "empty" in self.name:
            return 0
        reads = {(view.buffer, view.region): view for view in self.reads}.values()
        read = sum(view.bytes * view.share for view in reads)
        return read + sum(view.bytes * self.write_share for view in self.writes)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass(frozen=True)
class Gradient:
    """A call of `torch.autograd.grad`."""

    heads: list[View]
    leaves: list[View]
    given: list[View | None]  # for each head
    results: list[View | None]  # for each leaf


State = tuple[Buffer, Step | None]  # a buffer, just after that step wrote it


@dataclass(frozen=True, eq=False)
class Graph:
    device: torch.device  # it was recorded on
    steps: list[Step] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    lists: list[list[int]] = field(default_factory=list)  # the inputs that are lists of integers
    answer: Any = None
    # The inputs, and the tensors that the reference holds from elsewhere.
    tensors: dict[Value, torch.Tensor] = field(default_factory=dict)
    makers: dict[Value, Step] = field(default_factory=dict)
    # Of each buffer, the tensors that are not views of another.
    bases: dict[Buffer, list[Value]] = field(default_factory=lambda: defaultdict(list))
    readers: dict[Buffer, list[Step]] = field(default_factory=lambda: defaultdict(list))
    host_reads: list[View] = field(default_factory=list)  # whose values Python has seen
    forward_steps: int = 0  # those before a gradient was asked for
    gradients: list[Gradient] = field(default_factory=list)
    left_in_grad: list[View] = field(default_factory=list)  # what `backward()` left on its inputs
    doubts: list[str] = field(default_factory=list)  # of operators that are no steps
    obstacles: list[Obstacle] = field(default_factory=list)  # one for each cause

    @property
    def obstacle(self) -> str:
        """Why its steps cannot be run again. Empty if they can."""
        return str(self.obstacles[0]) if self.obstacles else ""

    @functools.cached_property
    def outputs(self) -> list[View]:
        return views_in(self.answer)

    @functools.cached_property
    def has_backward(self) -> bool:
        return any(step.is_backward for step in self.steps)

    @property
    def is_sized_by_data(self) -> bool:
        """Whether the size of any tensor depends on an input's values."""
        sized = (view for step in self.steps if step.sized_by_data for view in step.reads)
        return not all(view.constant for view in sized)

    @property
    def waits_for_data(self) -> bool:
        """Whether the host needs values from the device to go on."""
        return self.is_sized_by_data or not all(view.constant for view in self.host_reads)

    def live_steps(self) -> list[Step]:
        """Returns those that the answer, or a change to anything else, depends on."""
        changed = [
            view
            for step in self.steps
            for view in step.writes
            if view.buffer.is_input or step.link_bytes
        ]
        return steps_behind([*self.outputs, *self.left_in_grad, *changed])

    def readers_of(self, view: View) -> list[Step]:
        """Returns the steps that read what this view's buffer holds at this moment."""
        return [
            step
            for step in self.readers[view.buffer]
            if any(e.buffer is view.buffer and e.source is view.source for e in step.reads)
        ]

    def sole_reader(self, view: View) -> Step | None:
        readers = self.readers_of(view)
        return readers[0] if len(readers) == 1 and not self.returns(view) else None

    def returns(self, view: View) -> bool:
        return any(e.buffer is view.buffer and e.source is view.source for e in self.outputs)


def views_in(tree: Any) -> list[View]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, View)]


def steps_behind(views: Iterable[View]) -> list[Step]:
    """Returns all the steps that their values depend on, in order."""
    reached: set[Step] = set()
    pending = [view.source for view in views]
    while pending:
        if (step := pending.pop()) and step not in reached:
            reached.add(step)
            pending += [view.source for view in step.operands]
    return in_order(reached)


def lineage(graph: Graph, value: Value) -> list[Value]:
    """Returns the tensor, and each that it is a view of."""
    values = [value]
    while (maker := graph.makers.get(values[-1])) and not maker.writes:
        values.append(next(e.value for e in maker.operands if e.buffer is value.buffer))
    return values


def in_order(steps: Iterable[Step]) -> list[Step]:
    return sorted(set(steps), key=lambda step: step.index)


def inputs_behind(views: list[View]) -> set[Buffer]:
    every = [*views, *(view for step in steps_behind(views) for view in step.operands)]
    return {view.buffer for view in every if view.buffer.is_input and not view.constant}
