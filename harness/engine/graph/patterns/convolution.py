"""A convolution, in its inputs' own precision: with a search, a memory format or as a product."""

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.codegen.text import Code, called
from harness.engine.graph.obstacles import Unserved
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.products import running_dtype
from harness.engine.graph.steps import Graph, Step

ORDER = 90
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def find(graph: Graph, steps: list[Step]) -> list[Pattern]:
    is_slow = graph.device.type != "cpu"
    return [_Convolution(e, is_slow) for e in steps if e.name == "convolution" and e.matrix_flops]


class _Convolution(Pattern):
    def __init__(self, step: Step, is_slow: bool) -> None:
        self.kind, self.steps, self.is_slow = "convolution", [step], is_slow

    @property
    def region(self) -> None:
        return None  # how much of an epilogue it gets depends on its neighbours

    def options(self, device: torch.device) -> tuple[str, ...]:
        return (*["search"] * (device.type == "cuda"), "channels_last", "patches")

    def write(self, program: Program, option: str, in_fp32: bool) -> None:
        _write(program, self.steps[0], option)


def _write(program: Program, step: Step, option: str) -> None:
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
        block.convolves = True
    block.gives(step.result, block.let("y", text), dtype)


def _patches(source: str, step: Step) -> str:
    """Returns source for the windows as rows. cuDNN is slow on a vision transformer's patches."""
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
