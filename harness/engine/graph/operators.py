"""The FLOPs of torch's operators, and how much of its operands each one touches."""

import math
from typing import Any

import torch

# Operators that only move or make values.
_MOVES = """
    _to_copy clone copy contiguous cat stack repeat repeat_interleave flip roll tril triu diag_embed
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle im2col upsample_nearest1d
    upsample_nearest2d upsample_nearest3d slice_scatter select_scatter masked_fill masked_select
    where fill zero arange eye full ones zeros empty empty_strided scalar_tensor lift_fresh_copy
    rand randn randint bernoulli normal uniform nonzero _local_scalar_dense diagonal_copy
"""
MOVES = frozenset(_MOVES.split())
# For each element of the first operand. Every other operator counts one.
_PER_ELEMENT = {
    **dict.fromkeys(["_softmax", "_safe_softmax"], 5),  # maximum, subtract, exp, sum, divide
    **dict.fromkeys(["_log_softmax", "logsumexp", "silu", "_fused_rms_norm"], 4),
    **dict.fromkeys(["sigmoid", "var", "var_mean", "std", "std_mean", "softplus", "mse_loss"], 3),
    **dict.fromkeys(["linalg_vector_norm", "addcmul", "addcdiv"], 2),
    **dict.fromkeys(["gelu", "mish"], 5),
    # Mean, subtract, square, sum, scale, weight, bias.
    **dict.fromkeys(["native_layer_norm", "native_group_norm", "native_batch_norm"], 7),
    **dict.fromkeys(["_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm"], 7),
}
# The positions of the two matrices.
PRODUCTS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"], (0, 1)),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], (1, 2)),
    "convolution": (0, 1),
    "convolution_backward": (0, 2),
}
GATHERS = frozenset(["index", "index_select", "gather", "embedding", "take", "_unsafe_index"])
SCATTERS = frozenset(["index_put", "index_copy", "index_add", "scatter", "scatter_add"])
# These write their first operand without reading it.
OVERWRITES = frozenset(["copy", "fill", "zero", "normal", "uniform", "bernoulli"])
_UNMODELLED = ("linalg_", "_linalg_", "_fft_", "_cdist", "_grouped_mm", "_weight_int", "_trilinear")


def matrix_flops(name: str, args: tuple[Any, ...], result: torch.Tensor) -> int:
    if name == "convolution_backward":
        gradient, source, weight, transposed, wanted = *args[:3], args[7], args[10]
        each = 2 * (source if transposed else gradient).numel() * math.prod(weight.shape[1:])
        return int(each * sum(wanted[:2]))
    if name == "convolution":
        source, weight, transposed = args[0], args[1], args[6]
        # Each output gathers from one filter, or each input spreads through one.
        return int(2 * (source if transposed else result).numel() * math.prod(weight.shape[1:]))
    left, right = (args[position] for position in PRODUCTS[name])
    return int(2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1))


def vector_flops(name: str, args: tuple[Any, ...], operands: list[torch.Tensor], size: int) -> int:
    """`size` is that of the first result."""
    if name in PRODUCTS:
        biased = args[2] is not None if name == "convolution" else PRODUCTS[name] == (1, 2)
        return size * biased
    if name in MOVES or name in GATHERS or name.endswith("_like") or name.startswith("new_"):
        return 0
    if name in SCATTERS:
        return picked_by(name, args) if adds_to_target(name, args) else 0
    if name.startswith("nll_loss"):
        return int(args[1].numel())
    if "pool" in name and "adaptive" not in name:
        dims = int(name.partition("pool")[2][0])
        return size * math.prod(args[1] * dims if len(args[1]) == 1 else args[1])
    return _PER_ELEMENT.get(name, 1) * max([size, *(each.numel() for each in operands[:1])])


def is_unmodelled(name: str, namespace: str) -> bool:
    return namespace != "aten" or (name.startswith(_UNMODELLED) and name not in _PER_ELEMENT)


def adds_to_target(name: str, args: tuple[Any, ...]) -> bool:
    return name.endswith("_add") or (name == "index_put" and args[3:4] == (True,))


def picked_by(name: str, args: tuple[Any, ...]) -> int:
    """The elements that a scatter writes."""
    if name != "index_put":
        return int(args[2].numel() if name.startswith("scatter") else args[3].numel())
    target, indices = args[0], [each for each in args[1] if each is not None]
    if any(each.dtype == torch.bool for each in indices):
        return int(target.numel())
    indexed = math.prod(
        n for n, each in zip(target.shape, args[1], strict=False) if each is not None
    )
    picks = math.prod(torch.broadcast_shapes(*(each.shape for each in indices)))
    return int(picks * target.numel() // indexed)


def convolved_share(args: tuple[Any, ...], result: torch.Tensor) -> float:
    """Of its input that a convolution reads. A stride can step over some of it."""
    sizes = zip(args[0].shape[2:], args[1].shape[2:], result.shape[2:], strict=True)
    return 1 if args[6] else math.prod(min(1, out * taps / size) for size, taps, out in sizes)
