"""Writes a product of dequantised fp8 or int8 matrices as one of the matrices themselves."""

import dataclasses
from dataclasses import dataclass

import torch

from harness.engine.graph.codegen.program import Block, Program
from harness.engine.graph.codegen.text import Located
from harness.engine.graph.layouts import Layout, Probe
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.patterns.product.epilogues import (
    COLUMNS,
    ROWS,
    epilogue_of,
    is_returned_wide,
)
from harness.engine.graph.products import EIGHT_BIT, Factors
from harness.engine.graph.steps import View
from harness.engine.graph.tracing import At, copied_operand, offsets_of

_SCALE_BLOCK = 128  # the one that cuBLAS has kernels for
_ONE_BLOCK = (_SCALE_BLOCK, 0)


@dataclass
class _Scales:
    tensors: list[Located]
    number: float = 1

    def __mul__(self, other: "_Scales") -> "_Scales":
        return _Scales(self.tensors + other.tensors, self.number * other.number)

    def vary(self, axis: int) -> bool:
        return any(each.layout.varies(axis) for each in self.tensors)

    @property
    def terms(self) -> list[str]:
        """In fp32, each as a row or a column."""
        found = [
            each.only(ROWS, COLUMNS).unbroadcast().tensor(torch.float32) for each in self.tensors
        ]
        return found if self.number == 1 else [*found, repr(self.number)]


def write_quantised(program: Program, factors: Factors, option: str, in_fp32: bool) -> None:
    step, block = factors.step, program.block(factors.step)
    if (step.precision == "int8") != (option == "int_mm"):
        raise Unserved(f"{option} is not for {step.precision}")
    if factors.batch > 1:
        raise Mismatch("torch has no batched product of eight-bit matrices")
    probe = Probe(1, factors.m, factors.n)
    after = epilogue_of(block, factors, probe, takes_scales=True)
    if factors.addend and not after.bias:
        raise Mismatch("a whole matrix is added to it")
    (a, of_a), (b, of_b) = (_dequantised(block, *each) for each in factors.operands())
    operands = f"{a.only(ROWS, COLUMNS).tensor()}.contiguous(), "
    operands += f"{b.only(COLUMNS, ROWS).tensor()}.contiguous().mT"
    is_wide = in_fp32 or is_returned_wide(program.graph, after.result)
    dtype, bias = torch.float32 if is_wide else torch.bfloat16, after.bias
    rest = _Scales(after.scales, after.factor)  # what is left to do after the call

    if of_a.vary(COLUMNS) or of_b.vary(ROWS):
        if option != "scaled_mm":
            raise Unserved("its scales change along the sum")
        text = f"torch._scaled_mm({operands}, {_block_scales(of_a, of_b)}, out_dtype={dtype})"
        rest *= _Scales([], of_a.number * of_b.number)
    elif option == "int_mm":
        text, dtype, rest = f"torch._int_mm({operands})", torch.int32, of_a * of_b * rest
    else:
        scales, rest = _fitted(block, of_a * of_b * rest, option, (factors.m, factors.n))
        if bias and not rest.terms and not is_wide:
            scales, bias = f"{scales}, bias={bias.only(COLUMNS).tensor(dtype)}", None
        options = f"out_dtype={dtype}, use_fast_accum={option == 'fast_accum'}"
        text = f"torch._scaled_mm({operands}, {scales}, {options})"
    if rest.terms or bias or option == "int_mm":
        text = " * ".join([f"{text}.float()", *rest.terms])
        text += f" + {bias.only(COLUMNS).tensor()}" if bias else ""
        dtype, block.is_plain = torch.float32, False
    offsets = offsets_of(probe, after.result).only(ROWS, COLUMNS)
    block.gives(after.result.view, block.let("y", text), dtype, offsets)


def _dequantised(block: Block, probe: Probe, at: At) -> tuple[Located, _Scales]:
    scales = _Scales([])
    while at.view.dtype.itemsize > 1:
        written = at.written
        if written and (source := copied_operand(written.step, narrows=True)):
            at = written.operand(source)
            continue
        if not written or written.step.name not in ("mul", "div") or written.step.kwargs:
            raise Mismatch("a factor is more than an eight-bit matrix times its scales")
        (matrix, scale), divides = written.step.args, written.step.name == "div"
        if not divides and isinstance(scale, View) and scale.buffer.precision in EIGHT_BIT:
            matrix, scale = scale, matrix
        if isinstance(scale, View):
            found = block.locate(probe, written.operand(scale))
            text = f"{found.text}.reciprocal()" if divides else found.text
            scales.tensors.append(dataclasses.replace(found, text=text))
        else:
            scales.number *= 1 / scale if divides else scale
        at = written.operand(matrix)
    if at.view.dtype == torch.uint8:
        raise Mismatch("torch has no product of unsigned bytes")
    return block.locate(probe, at), scales


def _fitted(
    block: Block, scales: _Scales, option: str, sizes: tuple[int, int]
) -> tuple[str, _Scales]:
    """The call's two scales, and those that it leaves."""
    none = _Scales([])
    if not (scales.vary(ROWS) or scales.vary(COLUMNS)):
        return f"{_scale(block, scales, ())}, {_scale(block, none, ())}", none
    if option == "tensorwise":
        return f"{_scale(block, none, ())}, {_scale(block, none, ())}", scales
    columns = _Scales([each for each in scales.tensors if each.layout.varies(COLUMNS)])
    rows = _Scales([each for each in scales.tensors if each not in columns.tensors], scales.number)
    return f"{_scale(block, rows, (sizes[0], 1))}, {_scale(block, columns, (1, sizes[1]))}", none


def _scale(block: Block, scales: _Scales, shape: tuple[int, ...]) -> str:
    if not scales.tensors:
        text = f"torch.full({shape}, {float(scales.number)}, device=device)"
        return block.setup().let("scale", text)
    block.is_plain &= len(scales.terms) == 1
    text = f"({' * '.join(scales.terms)})"
    return f"{text}.expand({shape}).contiguous()" if shape else f"{text}.reshape(())"


def _block_scales(of_a: _Scales, of_b: _Scales) -> str:
    """cuBLAS takes those of 1 × 128 blocks with the sum's dimension outermost, and others not."""
    texts = []
    for scales, summed in ((of_a, COLUMNS), (of_b, ROWS)):
        if [each.layout.axes[summed][-1] for each in scales.tensors] != [_ONE_BLOCK]:
            raise Mismatch(f"its factors are not both scaled in blocks of {_SCALE_BLOCK}")
        scale = scales.tensors[0].only(ROWS, COLUMNS)
        blocked = [axis[-1:] == (_ONE_BLOCK,) for axis in scale.layout.axes]
        axes = [
            axis[:-1] if cut else axis for axis, cut in zip(scale.layout.axes, blocked, strict=True)
        ]
        text = scale.along(Layout(scale.layout.offset, tuple(axes))).tensor(torch.float32)
        by_columns = (summed == COLUMNS) != all(blocked)
        texts.append(f"{text}.mT.contiguous().mT" if by_columns else f"{text}.contiguous()")
    return ", ".join(texts)
