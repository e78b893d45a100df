"""Writes a product of widened or dequantised tensors in their own precision."""

from dataclasses import dataclass, field

import torch

from harness.engine.graph.layouts import Layout, Probe
from harness.engine.graph.patterns.expressions import Mismatch
from harness.engine.graph.patterns.products import Factors
from harness.engine.graph.rewriting.attention import offsets_of
from harness.engine.graph.rewriting.choices import Unserved
from harness.engine.graph.rewriting.program import Block, Program
from harness.engine.graph.rewriting.softmax import running_dtype
from harness.engine.graph.rewriting.text import Located
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, Written, copied_operand, onward, uncopied

_BATCH, _ROWS, _COLUMNS = range(3)  # the axes of each matrix's Probe
_SCALE_BLOCK = 128  # the one that cuBLAS has kernels for


@dataclass
class _Epilogue:
    """The steps after a product that its kernel can do."""

    result: At
    scales: list[Located] = field(default_factory=list)
    factor: float = 1
    bias: Located | None = None
    activation: str | None = None


def write_narrow(program: Program, factors: Factors, careful: bool) -> None:
    step, block = factors.step, program.block(factors.step)
    dtype, probe = running_dtype(step.precision), Probe(factors.batch, factors.m, factors.n)
    axes = (_BATCH, _ROWS, _COLUMNS) if factors.batch > 1 else (_ROWS, _COLUMNS)
    found = [block.locate(*each) for each in operands_of(factors)]
    a, b = (each.along(each.layout.only(*axes)).tensor(dtype) for each in found)
    operator, own = (
        "bmm" if factors.batch > 1 else "mm",
        _Epilogue(factors.result_at(*probe.coordinates)),
    )
    after = _epilogue(block, factors, probe, takes_scales=False)
    stays_wide = careful or _is_returned_wide(program.graph, after.result)
    if stays_wide and step.result.dtype == torch.float32:
        if program.device.type != "cuda":
            raise Mismatch("a CPU has no narrow product with an fp32 result")
        text, after, dtype = f"torch.{operator}({a}, {b}, torch.float32)", own, torch.float32
    elif after.bias and factors.batch == 1 and step.kwargs.get("alpha", 1) == 1:
        bias = after.bias.along(after.bias.layout.only(_COLUMNS)).tensor(dtype)
        text = f"torch.addmm({bias}, {a}, {b})"
        if after.activation:
            gelu = after.activation == "gelu"
            text = f"aten._addmm_activation({bias}, {a}, {b}, use_gelu={gelu})"
        block.gives(after.result.view, block.let("y", text), dtype, _offsets(probe, after, axes))
        return
    else:
        text, after = f"torch.{operator}({a}, {b})", own
    if (alpha := step.kwargs.get("alpha", 1)) != 1:
        text, block.is_plain = f"{text} * {alpha!r}", False
    if factors.addend:
        beta, block.is_plain = step.kwargs.get("beta", 1), False
        text = f"({text}).view({step.result.shape}) + {beta!r} * {block.tensor(factors.addend)}"
        text = f"({text}).view({[probe.sizes[axis] for axis in axes]})"
        dtype = step.result.dtype
    block.gives(after.result.view, block.let("y", text), dtype, _offsets(probe, after, axes))


def write_quantised(program: Program, factors: Factors, option: str, careful: bool) -> None:
    step, block = factors.step, program.block(factors.step)
    if factors.batch > 1:
        raise Mismatch("torch has no batched product of eight-bit matrices")
    probe = Probe(1, factors.m, factors.n)
    after = _epilogue(block, factors, probe, takes_scales=True)
    if factors.addend and not after.bias:
        raise Mismatch("a whole matrix is added to it")
    (a, rows, a_factor), (b, columns, b_factor) = (
        _dequantised(block, *e) for e in operands_of(factors)
    )
    left = f"{a.along(a.layout.only(_ROWS, _COLUMNS)).tensor()}.contiguous()"
    right = f"{b.along(b.layout.only(_COLUMNS, _ROWS)).tensor()}.contiguous().mT"
    factor = a_factor * b_factor * after.factor
    is_wide = careful or _is_returned_wide(program.graph, after.result)
    dtype = torch.float32 if is_wide else torch.bfloat16
    bias = after.bias and after.bias.along(after.bias.layout.only(_COLUMNS))
    by_blocks = any(e.layout.varies(_COLUMNS) for e in rows) or any(
        e.layout.varies(_ROWS) for e in columns
    )
    if by_blocks:
        if step.precision != "fp8" or option != "scaled_mm":
            raise Unserved("its scales change along the sum")
        scales = _block_scales(rows, columns)
        text = f"torch._scaled_mm({left}, {right}, {scales}, out_dtype={dtype})"
        rest = after.scales
    elif step.precision == "int8":
        text, rest = f"torch._int_mm({left}, {right}).float()", [*rows, *columns, *after.scales]
    else:
        every = [*rows, *columns, *after.scales]
        is_uniform = not any(e.layout.varies(axis) for e in every for axis in (_ROWS, _COLUMNS))
        if is_uniform and option == "tensorwise" and program.device.type == "cuda":
            raise Unserved("its scales are those of whole tensors already")
        by_rows = not is_uniform and option != "tensorwise"
        taken = every if is_uniform or by_rows else []
        first = _scale(
            block,
            [e for e in taken if not e.layout.varies(_COLUMNS)],
            factor,
            (factors.m, 1) if by_rows else (),
        )
        second = _scale(
            block,
            [e for e in taken if e.layout.varies(_COLUMNS)],
            1,
            (1, factors.n) if by_rows else (),
        )
        options = f"out_dtype={dtype}, use_fast_accum={option == 'fast_accum'}"
        rest, factor = [] if taken else every, 1
        if bias and not rest and not is_wide:
            options, bias = f"bias={bias.tensor(dtype)}, {options}", None
        text = f"torch._scaled_mm({left}, {right}, {first}, {second}, {options})"
    terms = [_broadcast(each) for each in rest] + ([repr(factor)] if factor != 1 else [])
    if terms or bias or step.precision == "int8":
        text = " * ".join([f"{text}.float()", *terms]) + (f" + {bias.tensor()}" if bias else "")
        dtype, block.is_plain = torch.float32, False
    block.gives(after.result.view, block.let("y", text), dtype, _offsets(probe, after, (1, 2)))


def operands_of(factors: Factors) -> list[tuple[Probe, At]]:
    left = Probe(factors.batch, factors.m, factors.k)
    right = Probe(factors.batch, factors.k, factors.n)
    return [
        (left, factors.left_at(*left.coordinates)),
        (right, factors.right_at(*right.coordinates)),
    ]


def _offsets(probe: Probe, after: _Epilogue, axes: tuple[int, ...]) -> Layout:
    return offsets_of(probe, after.result).only(*axes)


def _is_returned_wide(graph: Graph, at: At) -> bool:
    while (written := onward(at, graph.sole_reader(at.view))) and copied_operand(written.step):
        at = written.at
    return graph.returns(at.view) and at.view.dtype.itemsize > 2


def _epilogue(block: Block, factors: Factors, probe: Probe, takes_scales: bool) -> _Epilogue:
    graph, step = block.program.graph, factors.step
    after = _Epilogue(factors.result_at(*probe.coordinates), factor=step.kwargs.get("alpha", 1))
    at = after.result
    if factors.addend:
        assert at.written
        bias = block.locate(probe, at.written.operand(factors.addend))
        if not _is_per_column(bias) or step.kwargs.get("beta", 1) != 1:
            return after
        after.bias = bias
    while written := onward(at, graph.sole_reader(at.view)):
        step, before, at = written.step, at.view.buffer, written.at
        if copied_operand(step, narrows=True):
            continue
        others = [e for e in step.args if not (isinstance(e, View) and e.buffer is before)]
        if after.bias:
            if not takes_scales and (activation := _activation(step)):
                after.result, after.activation = at, activation
            break
        if (
            len(others) != 1
            or step.kwargs
            or not _absorb(block, probe, written, others[0], after, takes_scales)
        ):
            break
        after.result = at
    return after


def _absorb(
    block: Block, probe: Probe, written: Written, other: object, after: _Epilogue, scales: bool
) -> bool:
    name = written.step.name
    if isinstance(other, int | float) and scales and name == "mul":
        after.factor *= other
        return True
    if not isinstance(other, View) or other.value.distinct > max(probe.sizes):
        return False
    found = block.locate(probe, written.operand(other))
    if name == "add" and _is_per_column(found):
        after.bias = found
        return True
    if (
        scales
        and name == "mul"
        and not (found.layout.varies(_ROWS) and found.layout.varies(_COLUMNS))
    ):
        after.scales.append(found)
        return True
    return False


def _is_per_column(found: Located) -> bool:
    return not (found.layout.varies(_BATCH) or found.layout.varies(_ROWS))


def _activation(step: Step) -> str | None:
    """cuBLAS's GELU is the one with tanh."""
    is_known = step.name == "relu" or (
        step.name == "gelu" and step.kwargs.get("approximate") == "tanh"
    )
    return step.name if is_known else None


def _dequantised(block: Block, probe: Probe, at: At) -> tuple[Located, list[Located], float]:
    """The eight-bit matrix, the tensors that it is multiplied by, and a number."""
    scales, factor = list[Located](), 1.0
    while at.view.dtype.itemsize > 1:
        written = at.written
        if written and (source := copied_operand(written.step, narrows=True)):
            at = written.operand(source)
            continue
        if not written or written.step.name not in ("mul", "div") or written.step.kwargs:
            raise Mismatch("a factor is more than an eight-bit matrix times its scales")
        matrix, scale = written.step.args
        if written.step.name == "mul" and _holds_bytes(written, scale):
            matrix, scale = scale, matrix
        divides = written.step.name == "div"
        if isinstance(scale, View):
            found = block.locate(probe, written.operand(scale))
            text = f"{found.text}.reciprocal()" if divides else found.text
            scales.append(Located(text, found.shape, found.dtype, found.layout))
        else:
            factor *= 1 / scale if divides else scale
        at = written.operand(matrix)
    if at.view.dtype == torch.uint8:
        raise Mismatch("torch has no product of unsigned bytes")
    return block.locate(probe, at), scales, factor


def _holds_bytes(written: Written, operand: object) -> bool:
    if not isinstance(operand, View) or operand.value.distinct < written.result.elements:
        return False
    source = uncopied(written.operand(operand)).view
    return source.buffer.precision in ("fp8", "int8")


def _broadcast(scale: Located) -> str:
    """As a column or a row, in fp32."""
    layout = scale.layout
    axes = tuple(layout.axes[axis] if layout.varies(axis) else () for axis in (_ROWS, _COLUMNS))
    return scale.along(Layout(layout.offset, axes)).tensor(torch.float32)


def _scale(block: Block, scales: list[Located], factor: float, shape: tuple[int, ...]) -> str:
    if not scales:
        return block.setup().let("scale", f"torch.full({shape}, {float(factor)}, device=device)")
    terms = [*map(_broadcast, scales), *([repr(factor)] if factor != 1 else [])]
    block.is_plain &= len(terms) == 1
    text = terms[0] if len(terms) == 1 else f"({' * '.join(terms)})"
    return f"{text}.expand({shape}).contiguous()" if shape else f"{text}.reshape(())"


def _block_scales(rows: list[Located], columns: list[Located]) -> str:
    """Each with its outer dimension last in memory, as cuBLAS takes them."""
    if len(rows) != 1 or len(columns) != 1:
        raise Mismatch("only one of its factors is scaled by blocks")
    texts = []
    for scale, along_sum in ((rows[0], _COLUMNS), (columns[0], _ROWS)):
        layout = scale.layout
        if layout.axes[along_sum][-1] != (_SCALE_BLOCK, 0):
            raise Mismatch(f"its scales are not for blocks of {_SCALE_BLOCK}")
        axes = [layout.axes[_ROWS], layout.axes[_COLUMNS]]
        distinct = [axis[:-1] if axis[-1:] == ((_SCALE_BLOCK, 0),) else axis for axis in axes]
        text = scale.along(Layout(layout.offset, tuple(distinct))).tensor(torch.float32)
        is_square = all(len(new) < len(old) for new, old in zip(distinct, axes, strict=True))
        by_columns = (along_sum == _COLUMNS) != is_square
        texts.append(f"{text}.mT.contiguous().mT" if by_columns else f"{text}.contiguous()")
    return ", ".join(texts)
