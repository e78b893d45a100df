"""What a tensor held when a model read it, and source that makes one like it."""

import base64
import inspect
import math
import zlib
from dataclasses import dataclass

import torch

from harness.engine.graph.codegen.text import called
from harness.engine.graph.steps import Value, View
from harness.engine.regions import makers
from harness.engine.tensors import storage_as

# An additive mask holds numbers under this, and no activation does.
_MASKED = -9999
_SAMPLED = 2**16
_MOST_CONSTANTS = 2**12
_MOST_PACKED_BYTES, _MOST_KEPT_BYTES, _START_BYTES = 2**20, 2**28, 2**17
# Weights that start as all zeros or all ones would hide a kernel that ignores them.
_LEAST_SPREAD = 0.25

_MAKERS = (makers.drawn, makers.counted, makers.stored)


@dataclass(frozen=True)
class Sample:
    """A whole buffer's bytes, where they are indices, masks or constants, or else its spread."""

    data: bytes | None = None
    spread: tuple[float, float, float, float] = (0.0, 1.0, -4.0, 4.0)  # mean, deviation, range

    def part(self, value: Value) -> bytes:
        assert self.data is not None
        span = 1 + sum(
            (n - 1) * stride for n, stride in zip(value.shape, value.strides, strict=True)
        )
        start, size = value.offset * value.dtype.itemsize, span * value.dtype.itemsize
        return self.data[start : start + size] or self.data


def sample_of(view: View, tensor: torch.Tensor) -> Sample:
    flat = storage_as(tensor, tensor.dtype)
    if not tensor.is_floating_point() or (flat.itemsize > 1 and flat.amin() < _MASKED):
        return exactly(tensor)
    some = flat[:: len(flat) // _SAMPLED | 1].float().nan_to_num(0, 0, 0)
    mean, deviation, least, most = map(float, (some.mean(), some.std(False), *some.aminmax()))
    if least == most and view.buffer.is_input and len(flat) > 1:
        deviation, least, most = _LEAST_SPREAD / 2, least - _LEAST_SPREAD, most + _LEAST_SPREAD
    elif view.constant and len(flat) <= _MOST_CONSTANTS:
        return exactly(tensor)
    # With few digits, the same model gives the same file, and finds its compiles in the cache.
    mean, deviation, least, most = (float(f"{e:.3g}") for e in (mean, deviation, least, most))
    return Sample(spread=(mean, deviation, least, most))


def exactly(tensor: torch.Tensor) -> Sample:
    data = storage_as(tensor, torch.uint8)
    start = _bytes_of(data[: 4 * _MOST_PACKED_BYTES])
    if len(data) > _MOST_KEPT_BYTES or len(zlib.compress(start, 1)) > _MOST_PACKED_BYTES:
        return Sample(start[:_START_BYTES])
    return Sample(_bytes_of(data))


def _bytes_of(data: torch.Tensor) -> bytes:
    """Returns its bytes without NumPy, which a worker need not have."""
    held = bytearray(len(data))
    torch.frombuffer(held, dtype=torch.uint8).copy_(data)
    return bytes(held)


def maker_text(value: Value, sample: Sample | None, bound: int = 1) -> str:
    """Returns a call of one of the makers. Without a sample, indices are under `bound`."""
    form = [value.shape, value.strides, value.dtype]
    if sample and sample.data is not None:
        packed = zlib.compress(sample.part(value))
        if len(packed) > _MOST_PACKED_BYTES:
            packed = zlib.compress(sample.part(value)[:_START_BYTES])
        return called("stored", [*form, base64.b64encode(packed).decode()], {})
    if not value.dtype.is_floating_point:
        return called("counted", [*form, bound], {})
    spread = (sample or Sample()).spread
    return called("drawn", [*form, *(e if math.isfinite(e) else 1.0 for e in spread)], {})


def makers_for(calls: list[str]) -> str:
    """Returns the source of the makers that these calls of `maker_text`'s need."""
    used = {call.partition("(")[0] for call in calls}
    return "".join(f"\n{inspect.getsource(e)}\n" for e in _MAKERS if e.__name__ in used)
