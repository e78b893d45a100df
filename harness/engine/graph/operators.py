"""The FLOPs of torch's operators, and how much of its operands each one touches."""

import math
import re
from typing import Any

import torch

from harness.engine.graph.factorisations import FACTORISATIONS
from harness.engine.internals import dense_parts

aten = torch.ops.aten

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
# These gradients are given the forward pass's input, as their second operand, and never read it.
TAKES_SIZES_OF_SELF = re.compile(r"^(nll_loss(2d)?|\w*pool\dd(_with_indices)?)_backward$")
# For each element of the first operand. Every other operator counts one.
_PER_ELEMENT = {
    **dict.fromkeys(["_softmax", "_safe_softmax"], 5),  # maximum, subtract, exp, sum, divide
    **dict.fromkeys(["_log_softmax", "logsumexp", "silu", "_fused_rms_norm"], 4),
    **dict.fromkeys(["sigmoid", "var", "var_mean", "std", "std_mean", "softplus", "mse_loss"], 3),
    **dict.fromkeys(["linalg_vector_norm", "norm", "addcmul", "addcdiv"], 2),
    **dict.fromkeys(["gelu", "mish"], 5),
    # Mean, subtract, square, sum, scale, weight, bias.
    **dict.fromkeys(["native_layer_norm", "native_group_norm", "native_batch_norm"], 7),
    **dict.fromkeys(["_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm"], 7),
}
# These count one for each element, as pointwise operators do. Any other has no rule.
_PLAIN = """
    sum mean prod amax amin aminmax max min argmax argmin any all nansum count_nonzero cumsum
    cummin logcumsumexp sort topk kthvalue median searchsorted bucketize bincount histc cumprod
    unique_dim unique_consecutive _unique2 nonzero_static scatter_reduce index_reduce index_fill
    masked_scatter isin trace glu _prelu_kernel log_sigmoid_forward hardswish hardsigmoid hardtanh
    celu leaky_relu threshold softshrink hardshrink native_dropout rrelu_with_noise complex polar
    smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits xlogy addr
    floor_divide multinomial exponential random randperm linspace logspace channel_shuffle col2im
    _weight_norm_interface _native_batch_norm_legit_no_training __and __or __xor __iand __ior __ixor
    __lshift __rshift tril_indices triu_indices resize set narrow_copy _linalg_check_errors
    _softmax_backward_data _log_softmax_backward_data embedding_dense_backward cummax elu
"""
# Each takes at least one exponential, logarithm, root or sine for each element.
_SPECIAL = """
    exp exp2 expm1 log log2 log10 log1p tanh sin cos sigmoid silu gelu erf softplus mish sqrt rsqrt
    _softmax _safe_softmax _log_softmax logsumexp
"""
SPECIAL = frozenset(_SPECIAL.split())
# A recurrence through one of these cannot be turned into a parallel scan.
NON_LINEAR = SPECIAL | {"relu", "leaky_relu", "elu", "hardtanh", "clamp", "recurrent"}
_KNOWN = frozenset(_PLAIN.split())
# The positions of the two matrices. The result of these is the product itself.
PRODUCTS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], (0, 1)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], (1, 2)),
}
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm")
_PACKED = ("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu")
_DISTANCES = ("_cdist_forward", "_euclidean_dist")
# The operands that set the precision.
MATRIX_WORK = {
    **PRODUCTS,
    **dict.fromkeys(["vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "convolution"], (0, 1)),
    **dict.fromkeys(["_sparse_mm", "_trilinear", *_GROUPED, *_DISTANCES], (0, 1)),
    **dict.fromkeys(["addbmm", "_addmm_activation", "_sparse_addmm"], (1, 2)),
    "sparse_sampled_addmm": (1, 2),
    "convolution_backward": (0, 2),
    **dict.fromkeys([*_PACKED, *FACTORISATIONS], (0,)),
}
_BAGS = ("_embedding_bag", "_embedding_bag_forward_only")
GATHERS = frozenset(
    ["index", "index_select", "gather", "embedding", "take", "_unsafe_index", *_BAGS]
)
SCATTERS = frozenset(["index_put", "index_copy", "index_add", "scatter", "scatter_add"])
# These write their first operand without reading it.
OVERWRITES = frozenset(["copy", "fill", "zero", "normal", "uniform", "bernoulli"])
# What scaled_dot_product_attention becomes. They are seen where it is not taken as a whole call.
FUSED_ATTENTION = re.compile(r"_scaled_dot_product_\w+_attention")
_SPARSE_MOVES = re.compile(r"_?(sparse_\w+_tensor|to_dense|to_sparse|coalesce)")
_FFTS = {"_fft_c2c": 5, "_fft_r2c": 2.5, "_fft_c2r": 2.5}  # times n·log2(n)


def run(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    # On meta tensors torch does a scan through an n × n mask, whose size can overflow.
    if name in ("cumsum", "cumprod") and args[0].is_meta and func.__name__ == f"{name}.default":
        dtype = func(args[0].new_empty(1), 0, **kwargs).dtype
        return args[0].new_empty(args[0].shape, dtype=dtype)
    # On meta tensors a grouped product takes only bf16, and on a device any float.
    if name == "_grouped_mm" and args[0].is_meta and args[0].dtype != torch.bfloat16:
        narrow = (
            each.new_empty_strided(each.shape, each.stride(), dtype=torch.bfloat16)
            for each in args[:2]
        )
        return func(*narrow, *args[2:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


def matrix_flops(name: str, args: tuple[Any, ...], result: torch.Tensor) -> float:
    # A complex multiplication and addition is four of each.
    first = args[MATRIX_WORK[name][0]]
    return _real_flops(name, args, result) * (4 if first.is_complex() else 1)


def _real_flops(name: str, args: tuple[Any, ...], result: torch.Tensor) -> float:
    if name in FACTORISATIONS:
        return FACTORISATIONS[name](args, result)
    if name == "convolution_backward":
        gradient, source, weight, transposed, wanted = *args[:3], args[7], args[10]
        each = 2 * (source if transposed else gradient).numel() * math.prod(weight.shape[1:])
        return int(each * sum(wanted[:2]))
    if name == "convolution":
        source, weight, transposed = args[0], args[1], args[6]
        # Each output gathers from one filter, or each input spreads through one.
        return int(2 * (source if transposed else result).numel() * math.prod(weight.shape[1:]))
    if name in (*_PACKED, *_DISTANCES):
        return int(2 * result.numel() * args[0].shape[-1])
    if name == "_trilinear":  # as `bilinear` calls it: every weight meets every row
        return int(2 * len(result) * args[1].numel())
    left, right = (args[position] for position in MATRIX_WORK[name])
    if name == "sparse_sampled_addmm":
        return int(2 * dense_parts(args[0])[0].numel() * left.shape[-1])
    if right.layout != torch.strided:
        return int(2 * dense_parts(right)[0].numel() * left.shape[-2])
    if name in _GROUPED and (left.dim(), right.dim()) == (3, 2):  # the groups share the columns
        return int(2 * result.numel() * left.shape[-1])
    return int(2 * dense_parts(left)[0].numel() * (right.shape[-1] if right.dim() > 1 else 1))


def attention_flops(name: str, given: dict[str, Any]) -> tuple[float, float]:
    """Returns a fused attention's matrix and vector FLOPs. Its gradient has five products."""
    query, key, value = given["query"], given["key"], given["value"]
    rows, keys = query.shape[-2], key.shape[-2]
    rising = min(rows, keys) if given.get("is_causal") else 0
    pairs = math.prod(query.shape[:-2]) * (rising * (rising + 1) // 2 + (rows - rising) * keys)
    widths = query.shape[-1] + value.shape[-1]
    if "backward" in name:
        widths = 2 * widths + query.shape[-1]
    return 2 * pairs * widths, 5 * pairs


def vector_flops(
    name: str, args: tuple[Any, ...], operands: list[torch.Tensor], results: list[torch.Tensor]
) -> float:
    if name.startswith("_foreach_"):  # one operator on each tensor of a list
        own = name.removeprefix("_foreach_")
        return sum(vector_flops(own, args, [each], [each]) for each in args[0])
    size = results[0].numel() if results else 0
    if name in MATRIX_WORK:
        biased = args[2] is not None if name == "convolution" else MATRIX_WORK[name] == (1, 2)
        return size if biased and args[0].layout == torch.strided else 0
    if name in _BAGS:
        return int(args[1].numel() * args[0].shape[1])
    if name in _FFTS:
        real = results[0] if name == "_fft_c2r" else args[0]
        points = math.prod(real.shape[dim] for dim in args[1])
        return float(_FFTS[name] * real.numel() * math.log2(points))
    if _only_moves(name):
        return 0
    if name in SCATTERS:
        return picked_by(name, args) if adds_to_target(name, args) else 0
    if name.startswith("nll_loss"):
        return int(args[1].numel())
    if re.match(r"(max|avg)_pool\d", name) and "backward" not in name:
        dims = int(name.partition("pool")[2][0])
        return int(size * math.prod(args[1] * dims if len(args[1]) == 1 else args[1]))
    elements = [dense_parts(each)[0].numel() for each in (*results[:1], *operands[:1])]
    return _PER_ELEMENT.get(name, 1) * max(elements, default=0)


def _only_moves(name: str) -> bool:
    is_factory = name.endswith("_like") or name.startswith("new_")
    return name in MOVES or name in GATHERS or is_factory or bool(_SPARSE_MOVES.match(name))


def has_rule(name: str, func: Any) -> bool:
    tables = _KNOWN, _PER_ELEMENT, MATRIX_WORK, SCATTERS, _FFTS
    listed = _only_moves(name) or any(name in table for table in tables)
    by_kind = re.search(r"pool\d|^upsample_|^nll_loss|^_foreach_", name) or FUSED_ATTENTION.match(
        name
    )
    # The gradient of an operator that is counted for each element is counted so too.
    is_gradient = name.endswith("_backward") and not re.search("attention|rnn|linalg", name)
    known = listed or by_kind or is_gradient or torch.Tag.pointwise in func.tags
    return bool(known) and func.namespace == "aten"


def is_sized_by_data(name: str, func: Any, args: tuple[Any, ...]) -> bool:
    if name in ("index", "index_put"):
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    # bincount's size is its `minlength`, where that is given.
    return torch.Tag.dynamic_output_shape in func.tags and name != "bincount"


def adds_to_target(name: str, args: tuple[Any, ...]) -> bool:
    return name.endswith("_add") or (name == "index_put" and args[3:4] == (True,))


def picked_by(name: str, args: tuple[Any, ...]) -> int:
    """Returns how many elements a scatter writes."""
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
    """Returns the share of its input that a convolution reads, since a stride can skip some."""
    sizes = zip(args[0].shape[2:], args[1].shape[2:], result.shape[2:], strict=True)
    return 1 if args[6] else math.prod(min(1, out * taps / size) for size, taps, out in sizes)
