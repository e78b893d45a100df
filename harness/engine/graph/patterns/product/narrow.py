"""Writes a product of widened tensors in their own precision. Its sums stay in fp32."""

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.layouts import Probe
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns.product.epilogues import (
    BATCH,
    COLUMNS,
    ROWS,
    epilogue_of,
    is_returned_wide,
)
from harness.engine.graph.products import Factors, running_dtype
from harness.engine.graph.tracing import offsets_of


def write_narrow(program: Program, factors: Factors, in_fp32: bool) -> None:
    """With `in_fp32`, its result is not rounded either."""
    step, block = factors.step, program.block(factors.step)
    dtype, probe = running_dtype(step.precision), Probe(factors.batch, factors.m, factors.n)
    axes = (BATCH, ROWS, COLUMNS) if factors.batch > 1 else (ROWS, COLUMNS)
    a, b = (block.locate(*each).only(*axes).tensor(dtype) for each in factors.operands())
    after = epilogue_of(block, factors, probe, takes_scales=False)
    on_gpu = program.device.type == "cuda"
    if in_fp32 and not on_gpu:
        raise Mismatch("a CPU has no narrow product with an fp32 result")
    stays_wide = in_fp32 or (on_gpu and is_returned_wide(program.graph, after.result))
    stays_wide &= step.result.dtype == torch.float32 and dtype.itemsize == 2

    if after.bias and not stays_wide and factors.batch == 1 and after.factor == 1:
        result, bias = after.result, after.bias.only(COLUMNS).tensor(dtype)
        text = f"torch.addmm({bias}, {a}, {b})"
        if after.activation:
            gelu = after.activation == "gelu"
            text = f"aten._addmm_activation({bias}, {a}, {b}, use_gelu={gelu})"
    else:
        result, operator = factors.result_at(*probe.coordinates), "bmm" if BATCH in axes else "mm"
        text = f"torch.{operator}({a}, {b}{', torch.float32' if stays_wide else ''})"
        dtype = torch.float32 if stays_wide else dtype
        if factors.addend:
            alpha, beta = (step.kwargs.get(name, 1) for name in ("alpha", "beta"))
            addend = f"{block.tensor(factors.addend)} * {beta}"
            text = f"{text}.view({step.result.shape}) * {alpha} + {addend}"
            text = f"({text}).view({[probe.sizes[axis] for axis in axes]})"
            dtype, block.is_plain = step.result.dtype, False
        elif after.factor != 1:
            text, block.is_plain = f"{text} * {after.factor}", False
    block.gives(result.view, block.let("y", text), dtype, offsets_of(probe, result).only(*axes))
