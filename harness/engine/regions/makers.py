"""Functions that make a region's inputs. Their source is copied into its file."""

import torch


def drawn(
    shape: list[int],
    strides: list[int],
    dtype: torch.dtype,
    mean: float,
    deviation: float,
    least: float,
    most: float,
) -> torch.Tensor:
    """Returns random values with the spread that the model's had."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = torch.randn(span).mul_(deviation).add_(mean).clamp_(least, most)
    return flat.to(dtype).as_strided(shape, strides)


def counted(shape: list[int], strides: list[int], dtype: torch.dtype, bound: int) -> torch.Tensor:
    """Returns indices that are merely in range, for a model that was recorded without values."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = torch.ones(span) if dtype == torch.bool else torch.arange(span) * bound // span
    return flat.to(dtype).as_strided(shape, strides)


def stored(shape: list[int], strides: list[int], dtype: torch.dtype, packed: str) -> torch.Tensor:
    """Returns the model's own values. Where they were too many to store, the first ones repeat."""
    import base64
    import zlib

    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = torch.empty(span, dtype=dtype)
    if not flat.is_meta:
        data = torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(packed))), dtype=dtype)
        flat = data.to(flat.device).repeat(-(-span // len(data)))[:span]
    return flat.as_strided(shape, strides)
