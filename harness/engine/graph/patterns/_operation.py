"""Patterns that are one operation on some tensors, and that libraries have kernels for.

The kinds, with the operands that a kernel gets. Rows are a matrix.

    softmax, log_softmax          rows, dim
    rms_norm                      rows, weight or None, eps
    layer_norm                    rows, weight or None, bias or None, eps
    add_rms_norm, add_layer_norm  rows, residual, and then as above -> normalised rows, sums
    swiglu, reglu                 gate, up
    geglu                         gate, up, GELU's `approximate`
    cross_entropy                 logits, targets, reduction
    linear_cross_entropy          rows, weight, targets, reduction
    rotary                        [batch, positions, heads, width], cos, sin, whether interleaved
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.graph.codegen.program import Block, Program
from harness.engine.graph.codegen.text import Located, listed, literal
from harness.engine.graph.layouts import Layout, Probe
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.steps import Step, View, in_order
from harness.engine.graph.tracing import At, offsets_of

HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class OperationKernel:
    """A library's kernel. `call` and `fits` take the operands of its kind, `fits` on meta."""

    call: Callable[..., Any]
    fits: Callable[..., bool] = lambda *operands: True
    dtypes: tuple[torch.dtype, ...] = (*HALVES, torch.float32)  # of the first operand
    has_gradient: bool = True

    def require(self, kind: str, operands: Sequence[Any]) -> None:
        """Raises Unserved unless it takes these operands."""
        if operands[0].dtype not in self.dtypes or not self.fits(*operands):
            raise Unserved(f"its {kind} does not take these sizes or dtypes")


@dataclass(frozen=True)
class Elements:
    """An operand or a result, as a tensor with a dimension for each of these axes of a Probe."""

    probe: Probe
    at: At
    axes: tuple[int, ...]


class Operation(Pattern):
    """`torch_call` is source with a place for each operand, if torch has one call for it."""

    def __init__(
        self,
        kind: str,
        name: str,
        steps: Iterable[Step],
        operands: Sequence[Any],
        results: Sequence[Elements],
        *,
        torch_call: str | None = None,
        region: str | None = None,
        parts: Sequence[Pattern] = (),
        obstacle: str = "",  # why no call takes it
    ) -> None:
        self.kind, self.name, self.steps = kind, name, in_order(steps)
        self.operands, self.results, self.obstacle = operands, results, obstacle
        self._torch_call, self._region, self._parts = torch_call, region or kind, list(parts)

    @property
    def region(self) -> str:
        return self._region

    @property
    def parts(self) -> list[Pattern]:
        return self._parts

    def write_kernel(self, program: Program, kernel: OperationKernel) -> str:
        block = program.block(self.steps[0])
        operands = self.located(block)
        rows = operands[0].layout.axes[-1]
        if rows and rows[-1][1] != 1:
            raise Unserved(f"the rows of its {self.kind} do not lie along memory")
        kernel.require(self.kind, [_on_meta(each) for each in operands])
        held = program.name("kernel")
        program.held[held] = kernel.call
        function = block.setup().let(self.kind, f"torch.compiler.disable({held})")
        self._give(block, f"{function}({listed(list(map(_text, operands)))})", operands[0].dtype)
        return self.name

    def write_one_call(self, program: Program) -> str:
        block = program.block(self.steps[0])
        operands = self.located(block)
        if not self._torch_call or any(stride != 1 for _, stride in operands[0].layout.axes[-1]):
            raise Mismatch("it is not one call")
        self._give(block, self._torch_call.format(*map(_text, operands)), operands[0].dtype)
        return self.name

    def located(self, block: Block) -> list[Any]:
        """Returns the operands, with each tensor as it was before any copy or widening."""
        if self.obstacle:
            raise Unserved(self.obstacle)
        return [
            block.locate(each.probe, each.at).only(*each.axes)
            if isinstance(each, Elements)
            else each
            for each in self.operands
        ]

    def destinations(self) -> list[tuple[View, Layout]]:
        """Returns the tensor that each result stands for, and where its elements lie in that."""
        return [(e.at.view, offsets_of(e.probe, e.at).only(*e.axes)) for e in self.results]

    def _give(self, block: Block, call: str, rows_dtype: torch.dtype) -> None:
        """Names the call's results. Rows keep their dtype, and a loss takes the reference's."""
        destinations = self.destinations()
        names = [block.program.name("y") for _ in destinations]
        block.lines.append(f"{listed(names)} = {call}")
        for name, (view, offsets) in zip(names, destinations, strict=True):
            dtype = rows_dtype if len(offsets.axes) > 1 else view.dtype
            block.lines.append(f"{name} = {name}.reshape({offsets.sizes}).to({dtype})")
            block.gives(view, name, dtype, offsets)


def _text(operand: Any) -> str:
    return operand.tensor() if isinstance(operand, Located) else literal(operand)


def _on_meta(operand: Any) -> Any:
    if isinstance(operand, Located):
        return torch.empty(operand.layout.sizes, dtype=operand.dtype, device="meta")
    return operand
