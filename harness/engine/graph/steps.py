"""What a reference did: steps that read and write regions of buffers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass(eq=False)
class Buffer:
    bytes: int
    is_input: bool
    # The narrowest type that holds its information, which widening does not change.
    precision: str | None
    writer: "Step | None" = None


@dataclass
class View:
    buffer: Buffer
    region: object  # equal for views of the same elements
    bytes: int  # without repeats, which a broadcast has
    elements: int
    source: "Step | None"  # the last step that wrote the buffer
    share: float = 1  # of it that the step reads


@dataclass(eq=False)
class Step:
    name: str
    reads: list[View]
    writes: list[View]
    elementwise: bool = False
    vector_flops: float = 0
    matrix_flops: float = 0
    precision: str = ""
    write_share: float = 1
    # For a step that could apply a mask: the share of elements that it hides, if that is known.
    hides: Callable[[], float | None] = field(default=lambda: 0.0)
    doubt: str = ""
    needs_data: bool = False


def view_into(buffer: Buffer, tensor: torch.Tensor) -> View:
    merged: list[tuple[int, int]] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if merged and stride == math.prod(merged[-1]):
            merged[-1] = merged[-1][0], merged[-1][1] * size
        elif stride and size > 1:
            merged.append((stride, size))
    # Windows overlap, so there are no more elements than lie between the first and the last.
    span = 1 + sum(stride * (size - 1) for stride, size in merged)
    distinct = min(math.prod(size for _, size in merged), span, tensor.numel())
    region = tensor.storage_offset(), tensor.element_size(), *merged
    return View(buffer, region, distinct * tensor.element_size(), tensor.numel(), buffer.writer)
