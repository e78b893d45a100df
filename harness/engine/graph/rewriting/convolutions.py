"""Writes a convolution in its inputs' own precision, and in the chosen memory format."""

import torch

from harness.engine.graph.layouts import Probe
from harness.engine.graph.rewriting.axes import offsets_of, running_dtype
from harness.engine.graph.rewriting.choices import Unserved
from harness.engine.graph.rewriting.program import Program
from harness.engine.graph.rewriting.text import Code, called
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
    tensors = Code(source), Code(weight), bias and Code(bias)
    name = block.let("y", called("aten.convolution", [*tensors, *step.args[3:]], {}))
    probe = Probe(*shape)
    block.gives(step.result, name, dtype, offsets_of(probe, At(step.result, probe.whole())))
