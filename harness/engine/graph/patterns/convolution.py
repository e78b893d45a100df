"""Writes a convolution in its inputs' own precision: in a memory format, or as a product."""

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.codegen.text import Code, called
from harness.engine.graph.layouts import Probe
from harness.engine.graph.obstacles import Unserved
from harness.engine.graph.patterns.attention.axes import offsets_of, running_dtype
from harness.engine.graph.steps import Step
from harness.engine.graph.tracing import At

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def write_convolution(program: Program, step: Step, option: str) -> None:
    block, dtype, shape = program.block(step), running_dtype(step.precision), step.result.shape
    source, weight, bias = (each and block.converted(each, dtype) for each in step.args[:3])
    if option == "channels_last":
        if len(shape) not in _FORMATS:
            raise Unserved("channels-last is for two or three dimensions")
        last = f".contiguous(memory_format={_FORMATS[len(shape)]})"
        source, weight, block.is_plain = source + last, weight + last, False
    if option == "patches":
        patches, block.is_plain = _patches(source, step), False
        text = f"F.linear({patches}, {weight}.flatten(1), {bias}).movedim(-1, 1)"
    else:
        tensors = Code(source), Code(weight), bias and Code(bias)
        text = called("aten.convolution", [*tensors, *step.args[3:]], {})
    name, probe = block.let("y", text), Probe(*shape)
    block.gives(step.result, name, dtype, offsets_of(probe, At(step.result, probe.whole())))


def _patches(source: str, step: Step) -> str:
    """A row for each window. cuDNN is slow on a vision transformer's large ones."""
    stride, padding, dilation, is_transposed, _, groups = step.args[3:]
    window = step.args[1].shape[2:]
    strides = list(stride) * (len(window) // len(stride))  # one number may stand for all
    is_simple = not (any(padding) or is_transposed) and max(dilation) == groups == 1
    overlaps = any(apart < size for size, apart in zip(window, strides, strict=True))
    if not is_simple or overlaps or max(window) == 1:
        raise Unserved("its windows are no separate patches")
    for dim, (size, apart) in enumerate(zip(window, strides, strict=True), start=2):
        source += f".unfold({dim}, {size}, {apart})"
    return f"{source}.movedim(1, {len(window) + 1}).flatten({len(window) + 1})"
