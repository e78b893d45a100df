"""What each of torch's multilinear operators is in index notation."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence

import torch

from harness.engine.graph.codegen.text import operator_of
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import PRODUCTS
from harness.engine.graph.plans.lifting import (
    Coordinates,
    Lifter,
    Rule,
    broadcast,
    reads_part,
    unravelled,
)
from harness.engine.graph.plans.networks import (
    Affine,
    Applied,
    Factor,
    Leaf,
    Network,
    Pick,
    Relation,
    Term,
    size_of,
)
from harness.engine.graph.products import factors_of
from harness.engine.graph.sparsity import is_zero, keeps_zeros
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import copied_operand, scalar_factor

_SORTS = {"topk": 2, "sort": 1}  # the position of `dim`. Their indices differ along it
_NORMS = {"native_layer_norm": "F.layer_norm", "_fused_rms_norm": "F.rms_norm"}
_POSITIONS = {**_SORTS, "argmax": 1, "argmin": 1}


def _of(*factors: Factor, dtype: torch.dtype = torch.bool) -> Network:
    return Network((Term(1, factors),), dtype)


def _equal(one: Affine, other: Affine) -> Term:
    return Term(1, (Relation(one - other, is_equation=True),))


def _replaced(at: Coordinates, dim: int, *new: Affine) -> list[Affine]:
    return [*at[:dim], *new, *at[dim + 1 :]]


def _require_arithmetic(lifter: Lifter, step: Step) -> None:
    """Integers stay as they are, since a float may not hold what they add up to."""
    if not (step.writes[0].dtype.is_floating_point or lifter.is_one_hot(step)):
        raise Mismatch


# Elementwise operators


def _applied(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    """Lifts any elementwise step as one factor, so that only the wanted elements are worked out."""
    if len(step.writes) > 1 or any(isinstance(e, View | list) for e in step.kwargs.values()):
        raise Mismatch
    args, dtype = list(step.args[1:2] if step.name == "copy" else step.args), step.writes[0].dtype
    operands = [_typed(lifter, e, at) if isinstance(e, View) else e for e in args]
    if step.name in ("_to_copy", "copy", "clone"):
        factor = Applied("", tuple(operands), (), dtype)
    else:
        options = tuple(step.kwargs.items())
        factor = Applied(operator_of(step, in_place=False), tuple(operands), options, dtype)
    inner = [each.steps for each in factor.operands]
    network = Network((Term(1, (factor,)),), dtype, frozenset[Step]().union(*inner))
    if keeps_zeros(step) and lifter.is_one_hot(step):
        return network * _support(lifter.operand(args[0], at).simplified())
    return network


def _on_rows(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    """Lifts a norm or a softmax of which only some rows are read."""
    source, is_norm = step.args[0], step.name in _NORMS
    dim = len(at) - 1 if is_norm else step.args[1] % len(at)
    along = sorted(at[dim].indices, key=lambda index: -at[dim].steps.get(index, 0))
    # A row of one element has no index, and would be taken for an elementwise step.
    is_whole = at[dim] == Affine.of(*along) and size_of(along) == source.shape[dim] > 1
    is_apart = all(each.indices.isdisjoint(along) for each in _replaced(at, dim))
    if not (is_whole and is_apart and reads_part(step, at)) or (is_norm and len(step.args[1]) > 1):
        raise Mismatch
    args = [_typed(lifter, each, at) if isinstance(each, View) else each for each in step.args]
    operator, dtype = _NORMS.get(step.name, operator_of(step)), step.writes[0].dtype
    args[1] = args[1] if is_norm else -1
    factor = Applied(operator, tuple(map(_frozen, args)), (), dtype, tuple(along))
    inner = frozenset[Step]().union(*(each.steps for each in factor.operands))
    return Network((Term(1, (factor,)),), dtype, inner)


def _frozen(argument: object) -> object:
    return tuple(argument) if isinstance(argument, list) else argument


def _typed(lifter: Lifter, view: View, at: Coordinates) -> Network:
    """Reads an operand of a nonlinear step, which gets it in the dtype that it had."""
    network = lifter.operand(view, at).simplified()
    if network.dtype == view.dtype and not network.cancels:
        return network
    cast = Term(1, (Applied("", (network,), (), view.dtype),))
    return Network((cast,), view.dtype, network.steps)


def _support(network: Network) -> Network:
    """Returns a mask that is 1 wherever a sum of one-hot terms may not be 0, as one-hot terms."""
    terms, earlier = [], list[Factor]()
    for term in network.terms:
        places = Term(1, tuple(term.one_hots))
        places = dataclasses.replace(places, summed=term.summed & places.indices)
        if not term.one_hots or (places.summed and not _are_distinct(places)):
            return _of()
        terms.append(places * Term(1, tuple(earlier)))
        # Its own summed indices are no others', so the mask of what it has covered is closed.
        earlier.append(
            Applied("aten.logical_not", (Network((places,), torch.bool),), (), torch.bool)
        )
    return Network(tuple(terms), torch.bool)


def _are_distinct(term: Term) -> bool:
    """Returns whether no two of the summed one-hots of a term are hot in the same place."""
    for pick in (pick for each in term.one_hots for pick in each.affine.picks):
        leaf, step = pick.source, pick.source.source
        if step and step.name in _SORTS and leaf.value == step.writes[1].value:
            dim = step.argument(_SORTS[step.name], "dim", -1)
            along = leaf.coordinates[dim if isinstance(dim, int) else -1]
            if set(along.steps) >= term.summed and len(along.steps) == 1:
                return True
    return False


def _is_mere_copy(lifter: Lifter, step: Step) -> bool:
    """A cast to less than the inputs have is a rounding that the task asks for."""
    old, new = step.args[1 if step.name == "copy" else 0].dtype, step.writes[0].dtype
    if step.kwargs.get("device") not in (None, lifter.graph.device):
        return False
    if old == new or old == torch.bool:
        return True
    if not old.is_floating_point:
        return new.is_floating_point and lifter.is_one_hot(step)
    is_wide_enough = new.itemsize > old.itemsize or (
        old.itemsize > new.itemsize >= max(2, lifter.input_widths[step])
    )
    return new.is_floating_point and is_wide_enough


def _copy(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if _is_mere_copy(lifter, step) or copied_operand(step):
        return lifter.operand(step.args[1 if step.name == "copy" else 0], at)
    return _applied(lifter, step, at)


def _fill(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if step.fill is None:  # its value is a tensor's
        raise Mismatch
    return lifter.operand(step.fill, at)


def _multiply(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    is_mask = step.writes[0].dtype == torch.bool
    if step.name != "mul" and not is_mask:
        return _applied(lifter, step, at)
    if not is_mask:
        _require_arithmetic(lifter, step)
    return lifter.operand(step.args[0], at) * lifter.operand(step.args[1], at)


def _divide(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    (numerator, divisor), dtype = step.args[:2], step.writes[0].dtype
    if step.kwargs.get("rounding_mode") or not divisor:
        return _applied(lifter, step, at)
    if not isinstance(divisor, View):
        return lifter.operand(numerator, at) * Term(1 / divisor)
    inner = lifter.operand(divisor, at).simplified()
    inverse = Term(1, (Applied("aten.reciprocal", (inner,), (), dtype),))
    return lifter.operand(numerator, at) * Network((inverse,), dtype, inner.steps)


def _add(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    _require_arithmetic(lifter, step)
    if step.writes[0].dtype == torch.bool:
        raise Mismatch
    if step.name == "neg":
        return lifter.operand(step.args[0], at) * Term(-1)
    first, second = step.args[1::-1] if step.name == "rsub" else step.args[:2]
    weight = step.argument(2, "alpha", 1) * (1 if step.name == "add" else -1)
    return lifter.operand(first, at) + lifter.operand(second, at) * Term(weight)


def _power(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if step.args[1] != 2 or not step.writes[0].dtype.is_floating_point:
        return _applied(lifter, step, at)
    return lifter.operand(step.args[0], at) * lifter.operand(step.args[0], at)


# Masks


def _integer(lifter: Lifter, operand: View | float, at: Coordinates) -> Affine:
    """Returns an integer as a sum of indices, where it comes from `arange`, or else as a pick."""
    if not isinstance(operand, View):
        if not isinstance(operand, int):
            raise Mismatch
        return Affine(operand)
    if operand.dtype.is_floating_point or operand.dtype == torch.bool:
        raise Mismatch
    leaf = lifter.leaf(operand, broadcast(at, operand.shape))
    step, inner = leaf.source, leaf.coordinates
    if step and step.name in _POSITIONS and step.writes[-1].buffer is operand.buffer:
        dim = step.argument(_POSITIONS[step.name], "dim", None if "arg" in step.name else -1)
        if isinstance(dim, int):
            return Affine(0, {Pick(leaf, step.args[0].shape[dim]): 1})
    if step and leaf.value == step.writes[0].value and not step.kwargs.get("alpha"):
        if step.name == "arange":
            start = step.args[0] if step.args[1:] else 0
            return inner[0] * int(step.argument(2, "step", 1)) + int(start)
        if step.name in ("add", "sub") and operand.constant:
            first, second = (_integer(lifter, each, inner) for each in step.args[:2])
            return first + second if step.name == "add" else first - second
        is_copy = step.name == "clone" or (step.name == "_to_copy" and operand.dtype == torch.int64)
        if is_copy and step.args[0].dtype in (torch.int32, torch.int64):
            return _integer(lifter, step.args[0], inner)
    return Affine(0, {Pick(leaf): 1})


def _compare(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    try:
        ahead = _integer(lifter, step.args[0], at) - _integer(lifter, step.args[1], at)
    except Mismatch:
        return _applied(lifter, step, at)
    if len(ahead.picks) > (step.name == "eq") or len(ahead.picks) == len(ahead.steps):
        return _applied(lifter, step, at)
    ahead = ahead * -1 if step.name in ("le", "lt") else ahead
    return _of(Relation(ahead - (step.name in ("lt", "gt")), is_equation=step.name == "eq"))


def _opposite(mask: Network) -> Network:
    """Returns the opposite of a mask that is one inequality."""
    match mask.simplified().terms:
        case [Term(1, [Relation(affine, False)], summed)] if not summed:
            return dataclasses.replace(mask, terms=_of(Relation(affine * -1 - 1, False)).terms)
    raise Mismatch


def _invert(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if step.args[0].dtype != torch.bool:
        raise Mismatch
    return _opposite(lifter.operand(step.args[0], at))


def _choose(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    """Lifts a choice between a tensor and zero as a product with the mask."""
    mask, if_true, if_false = step.args
    if step.name == "masked_fill":
        if_false, mask, if_true = step.args
    if mask.constant or lifter.is_one_hot(mask.source):
        if is_zero(if_false):
            return lifter.operand(mask, at) * lifter.operand(if_true, at)
        if is_zero(if_true) and mask.constant:
            return _opposite(lifter.operand(mask, at)) * lifter.operand(if_false, at)
    return _applied(lifter, step, at)


def _triangle(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    above = at[-1] - at[-2] - step.argument(1, "diagonal", 0)
    kept = Relation(above if step.name == "triu" else above * -1, is_equation=False)
    return lifter.operand(step.args[0], at) * Term(1, (kept,))


def _diagonal(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if step.name == "eye":
        return _of() * _equal(*at)
    if step.args[1:] or step.kwargs:
        raise Mismatch
    return lifter.read(step.args[0], at[:-1]) * _equal(*at[-2:])


def _take_diagonal(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if len(step.args[0].shape) != 2 or step.argument(1, "offset", 0):
        raise Mismatch
    return lifter.read(step.args[0], [at[0], at[0]])


# Sums and products


def _sum(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    _require_arithmetic(lifter, step)
    source, is_norm = step.args[0], step.name == "linalg_vector_norm"
    count, given = len(source.shape), step.argument(2 if is_norm else 1, "dim")
    dims = {dim % count for dim in given} if given and count else set(range(count))
    kept = iter([e for dim, e in enumerate(at) if dim not in dims] if len(at) == count else at)
    inner = [lifter.index(step, n) if d in dims else next(kept) for d, n in enumerate(source.shape)]
    network, summed = lifter.read(source, inner), [inner[dim] for dim in dims]
    if is_norm:
        if step.argument(1, "ord", 2) != 2 or source.dtype.is_complex:
            raise Mismatch
        squares = (network * lifter.read(source, inner)).summed_over(*summed).simplified()
        dtype = torch.promote_types(step.writes[0].dtype, torch.float32)
        positive = _of(Applied("aten.relu", (squares,), (), dtype), dtype=dtype)
        root = Term(1, (Applied("aten.sqrt", (positive,), (), step.writes[0].dtype),))
        return Network((root,), step.writes[0].dtype, squares.steps)
    scale = 1 / math.prod(source.shape[dim] for dim in dims) if step.name == "mean" else 1
    return network.summed_over(*summed) * Term(scale)


def _trace(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    along = lifter.index(step, min(step.args[0].shape))
    return lifter.read(step.args[0], [along, along]).summed_over(along)


def _running_sum(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if not (step.args[0].dtype.is_floating_point and at):
        raise Mismatch
    dim = step.args[1] % len(at)
    earlier = lifter.index(step, step.args[0].shape[dim])
    network = lifter.read(step.args[0], _replaced(at, dim, earlier))
    return (network * Term(1, (Relation(at[dim] - earlier, False),))).summed_over(earlier)


def _product(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    if not (factors := factors_of(step)) or not step.writes[0].dtype.is_floating_point:
        raise Mismatch
    k, has_columns = lifter.index(step, factors.k), len(factors.right.shape) > 1
    left = lifter.read(factors.left, [*(at[:-1] if has_columns else at), k])
    right = lifter.read(factors.right, [*at[:-2], k, at[-1]] if has_columns else [k])
    network = (left * right).summed_over(k) * Term(step.kwargs.get("alpha", 1))
    if factors.addend:
        network += lifter.operand(factors.addend, at) * Term(step.kwargs.get("beta", 1))
    return network


# Windows


def _each(values: Sequence[int], count: int) -> list[int]:
    """Returns a value for each dimension, where one may stand for all."""
    return list(values) * (count // len(values))


def _padded(
    lifter: Lifter, view: View, at: Coordinates, last: Sequence[tuple[int, int]]
) -> Network:
    """Reads a tensor with zeros around its last dimensions. `at` counts from the first zero."""
    if not any(map(any, last)):
        return lifter.read(view, at)
    padding = (*[(0, 0)] * (len(at) - len(last)), *last)
    return _of(Leaf(view.value, view.source, tuple(at), padding), dtype=view.dtype)


def _pad(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    sides = step.args[1]
    if step.argument(2, "value", 0) or min(sides) < 0:
        raise Mismatch
    return _padded(lifter, step.args[0], at, list(zip(sides[::2], sides[1::2], strict=True))[::-1])


def _windows(
    places: Coordinates, taps: Coordinates, strides: Sequence[int], dilations: Sequence[int]
) -> list[Affine]:
    every = zip(places, taps, _each(strides, len(taps)), _each(dilations, len(taps)), strict=True)
    return [place * stride + tap * dilation for place, tap, stride, dilation in every]


def _convolution(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    source, weight, bias, strides, padding, dilations, is_transposed, _, groups = step.args
    batch, channel, *places = at
    group, own = unravelled(channel, [groups, step.writes[0].shape[1] // groups])
    width, padding = source.shape[1] // groups, _each(padding, len(places))
    summed = lifter.index(step, width)
    taps, inner = [lifter.index(step, size) for size in weight.shape[2:]], group * width + summed
    if is_transposed:
        spread = [lifter.index(step, size) for size in source.shape[2:]]
        network = lifter.read(source, [batch, inner, *spread])
        network *= lifter.read(weight, [inner, own, *taps])
        reached = _windows(spread, taps, strides, dilations)
        for place, each, cropped in zip(places, reached, padding, strict=True):
            network *= _equal(place, each - cropped)
        network = network.summed_over(*spread)
    else:
        windows = _windows(places, taps, strides, dilations)
        network = _padded(lifter, source, [batch, inner, *windows], [(e, e) for e in padding])
        network *= lifter.read(weight, [channel, summed, *taps])
    network = network.summed_over(summed, *taps)
    return network + lifter.read(bias, [channel]) if bias else network


def _pool(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    source, count = step.args[0], int(step.name[-2])
    sizes, results = source.shape[-count:], step.writes[0].shape[-count:]
    if "adaptive" in step.name:
        if any(size % result for size, result in zip(sizes, results, strict=True)):
            raise Mismatch
        window = strides = list(map(operator.floordiv, sizes, results))
        padding = [0] * count
    else:
        window = _each(step.args[1], count)
        strides = step.argument(2, "stride") or window
        padding = _each(step.argument(3, "padding") or [0], count)
        counts_zeros = step.argument(5, "count_include_pad", True) or not any(padding)
        if (
            step.argument(4, "ceil_mode")
            or step.argument(6, "divisor_override")
            or not counts_zeros
        ):
            raise Mismatch
    taps = [lifter.index(step, size) for size in window]
    inner = [*at[:-count], *_windows(at[-count:], taps, strides, [1])]
    network = _padded(lifter, source, inner, [(each, each) for each in padding])
    return network.summed_over(*taps) * Term(1 / math.prod(window))


def _unfold(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    source, (window, dilations, padding, strides) = (
        step.args[0],
        (_each(e, 2) for e in step.args[1:]),
    )
    every = zip(source.shape[-2:], window, dilations, padding, strides, strict=True)
    counts = [(n + 2 * pad - apart * (taps - 1) - 1) // by + 1 for n, taps, apart, pad, by in every]
    channel, *taps = unravelled(at[-2], [source.shape[-3], *window])
    windows = _windows(unravelled(at[-1], counts), taps, strides, dilations)
    return _padded(lifter, source, [*at[:-2], channel, *windows], [(e, e) for e in padding])


# Moves


def _repeat(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    source = step.args[0]
    every = zip(
        at[-len(source.shape) :], step.args[1][-len(source.shape) :], source.shape, strict=False
    )
    return lifter.read(source, [unravelled(each, [times, n])[1] for each, times, n in every])


def _join(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    dim, pieces = step.argument(1, "dim", 0) % len(at), [e for e in step.args[0] if e.elements]
    sizes = [1 if step.name == "stack" else each.shape[dim] for each in pieces]
    networks = []
    for piece, start, size in zip(pieces, itertools.accumulate([0, *sizes]), sizes, strict=False):
        is_within = (at[dim] - start).is_under(size)
        own = at[dim] - start if is_within else lifter.index(step, size)
        if (here := _equal(at[dim], own + start)).simplified():
            inner = _replaced(at, dim, *([] if step.name == "stack" else [own]))
            network = lifter.read(piece, inner) * here
            networks.append(network if is_within else network.summed_over(own))
    return functools.reduce(operator.add, networks)


def _pick(lifter: Lifter, indices: View, at: Coordinates, size: int, wraps: bool = False) -> Affine:
    """Returns the coordinate that a tensor of indices gives, as a sum of indices if it is one."""
    value = _integer(lifter, indices, at)
    if value.is_under(size):
        return value
    leaf = lifter.leaf(indices, broadcast(at, indices.shape))
    return Affine(0, {Pick(leaf, size, "wrap" if wraps else ""): 1})


def _gather(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    table = step.args[0]
    if step.name == "embedding":
        return lifter.read(table, [_pick(lifter, step.args[1], at[:-1], table.shape[0]), at[-1]])
    if not table.shape or step.sized_by_data:
        raise Mismatch
    if step.name != "index":
        dim, indices = step.args[1] % len(at), step.args[2]
        pick = _pick(lifter, indices, at if step.name == "gather" else [at[dim]], table.shape[dim])
        return lifter.read(table, _replaced(at, dim, pick))
    picked = {dim: each for dim, each in enumerate(step.args[1]) if each}
    count = len(at) - len(table.shape) + len(picked)
    # The picks' dimensions come first, unless they pick along dimensions that lie side by side.
    first = min(picked) if max(picked) - min(picked) < len(picked) else 0
    own, rest = at[first : first + count], iter([*at[:first], *at[first + count :]])
    inner = [
        _pick(lifter, picked[dim], own, size, wraps=True) if dim in picked else next(rest)
        for dim, size in enumerate(table.shape)
    ]
    return lifter.read(table, inner)


def _scatter(lifter: Lifter, step: Step, at: Coordinates) -> Network:
    _require_arithmetic(lifter, step)
    target, dim, indices, values = step.args[:4]
    dim, is_by_row = dim % len(at), step.name == "index_add"
    sizes = _replaced(
        list(map(Affine, target.shape)), dim, Affine(indices.shape[-1 if is_by_row else dim])
    )
    if step.kwargs or step.args[4:] or not (is_by_row or sizes == list(map(Affine, indices.shape))):
        raise Mismatch
    along = lifter.index(step, sizes[dim].offset)
    inner = _replaced(at, dim, along)
    pick = _pick(lifter, indices, [along] if is_by_row else inner, target.shape[dim])
    places = Term(1, _equal(at[dim], pick).factors, along.indices)
    if step.name == "scatter" and not (
        is_zero(target) and (not places.summed or _are_distinct(places))
    ):
        raise Mismatch
    written = lifter.read(values, inner) if isinstance(values, View) else lifter.operand(values, at)
    return lifter.read(target, at) + written * places


def _always(lifter: Lifter, step: Step) -> bool:
    return True


def _if_one_hot(lifter: Lifter, step: Step) -> bool:
    return lifter.is_one_hot(step)


def _is_free_copy(lifter: Lifter, step: Step) -> bool:
    return (
        _is_mere_copy(lifter, step) or copied_operand(step) is not None or lifter.is_one_hot(step)
    )


def _is_free_product(lifter: Lifter, step: Step) -> bool:
    """A scaling, an outer product, or a product that only one step needs."""
    largest = max((each.value.distinct for each in step.reads), default=0)
    is_outer = step.writes[0].elements > largest
    is_own = step.name != "div" and lifter.graph.sole_reader(step.writes[0]) is not None
    return bool(scalar_factor(step)) or is_outer or is_own or lifter.is_one_hot(step)


def _is_constant_or_one_hot(lifter: Lifter, step: Step) -> bool:
    return step.writes[0].constant or lifter.is_one_hot(step)


_GATHERS = ("index", "index_select", "gather", "embedding")
_POOLS = ("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
_RULES = {
    **dict.fromkeys(["clone", "_to_copy", "copy"], Rule(_copy, _is_free_copy)),
    **dict.fromkeys(["mul", "bitwise_and", "logical_and"], Rule(_multiply, _is_free_product)),
    **dict.fromkeys(["add", "sub", "rsub"], Rule(_add, _if_one_hot)),
    **dict.fromkeys(["eq", "ge", "gt", "le", "lt"], Rule(_compare, _is_constant_or_one_hot)),
    **dict.fromkeys(["bitwise_not", "logical_not"], Rule(_invert, _is_constant_or_one_hot)),
    **dict.fromkeys(["where", "masked_fill"], Rule(_choose, _if_one_hot)),
    **dict.fromkeys(["tril", "triu"], Rule(_triangle, _always)),
    **dict.fromkeys(["eye", "diag_embed"], Rule(_diagonal, _always)),
    **dict.fromkeys(["sum", "mean", "linalg_vector_norm"], Rule(_sum, _if_one_hot)),
    **dict.fromkeys(PRODUCTS, Rule(_product, _if_one_hot)),
    **dict.fromkeys(_POOLS, Rule(_pool)),
    **dict.fromkeys(["cat", "stack"], Rule(_join)),
    **dict.fromkeys(_GATHERS, Rule(_gather, _always)),
    **dict.fromkeys(["scatter", "scatter_add", "index_add"], Rule(_scatter, _if_one_hot)),
    **dict.fromkeys([*_NORMS, "_softmax", "_log_softmax"], Rule(_on_rows, _always)),
    "diagonal_copy": Rule(_take_diagonal, _always),
    "fill": Rule(_fill, _always),
    "div": Rule(_divide, _is_free_product),
    "neg": Rule(_add, _always),
    "pow": Rule(_power),
    "trace": Rule(_trace),
    "cumsum": Rule(_running_sum),
    "convolution": Rule(_convolution),
    "constant_pad_nd": Rule(_pad, _always),
    "im2col": Rule(_unfold, _always),
    "repeat": Rule(_repeat, _always),
}
# The steps that sum or select, and so may have a cheaper order.
ROOTS = frozenset(
    [
        *PRODUCTS,
        *_GATHERS,
        "diagonal_copy",
        *_POOLS,
        "sum",
        "mean",
        "linalg_vector_norm",
        "trace",
        "convolution",
    ]
)


def lifter_for(graph: Graph) -> Lifter:
    return Lifter(graph, _RULES, Rule(_applied, _if_one_hot))
