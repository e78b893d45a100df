"""The operations that a whole task may be, each with its plain definition in torch.

Those that are also patterns take the operands in graph/patterns/_operation.py, and serve a task
that only comes close to one, or that cannot be recorded. The others are:

    topk           rows, k -> values, indices
    top_p          rows, p, whether the rows are logits
    gated_delta    q, k, v, log decay, beta, scale, state or None -> outputs, state
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_USUAL_EPS, _LARGEST_EPS = (1e-6, 1e-5), 1e-2
_IGNORED = -100  # the target that torch and the libraries leave out


@dataclass(frozen=True)
class Clues:
    """What is known of a task without running anything."""

    tensors: list[Tensor]
    numbers: list[float]  # among its inputs, and then in its steps
    steps: set[str]  # their names
    has_products: bool
    shapes: list[tuple[int, ...]]  # of its outputs


@dataclass(frozen=True)
class Guess:
    kind: str
    name: str
    plain: Callable[..., Any]
    operands: Callable[[list[Tensor]], tuple[Any, ...]]  # from the task's tensors
    is_one_call: bool = True  # of torch's
    is_random: bool = False  # so one answer cannot confirm it
    heads_first: bool = False  # the task has its first result that way, unlike the kernels


def guesses_for(clues: Clues) -> Iterator[Guess]:
    families: list[Callable[[Clues], Iterator[Guess]]] = [_losses, _gated_deltas]
    if not clues.has_products:
        families += [_softmaxes, _norms, _swiglus, _selections]
    for family in families if clues.tensors else ():
        yield from family(clues)


def _taking(*arguments: Any) -> Callable[[list[Tensor]], tuple[Any, ...]]:
    """Returns what picks the operands. Each argument picks one, or stands as it is."""
    return lambda tensors: tuple(each(tensors) if callable(each) else each for each in arguments)


def _whole(position: int) -> Callable[[list[Tensor]], Tensor]:
    return lambda tensors: tensors[position]


def _flat(position: int) -> Callable[[list[Tensor]], Tensor]:
    return lambda tensors: tensors[position].flatten()


def _rows(position: int, dims: int = 1) -> Callable[[list[Tensor]], Tensor]:
    """Picks a tensor as a matrix, whose rows are its last `dims` dimensions."""
    return lambda tensors: tensors[position].reshape(-1, tensors[position].shape[-dims:].numel())


def _orders(clues: Clues, *counts: int) -> Iterator[tuple[int, ...]]:
    if len(clues.tensors) in counts:
        yield from itertools.permutations(range(len(clues.tensors)))


def _softmaxes(clues: Clues) -> Iterator[Guess]:
    for (x,) in _orders(clues, 1):
        for dim in range(-1, -1 - clues.tensors[x].dim(), -1):
            for plain in (torch.softmax, torch.log_softmax):
                kind = plain.__name__
                yield Guess(kind, f"{kind}(x, {dim})", plain, _taking(_whole(x), dim))


def _norms(clues: Clues) -> Iterator[Guess]:
    given = [each for each in clues.numbers if 0 < each <= _LARGEST_EPS]
    for eps, (x, *rest) in itertools.product(given or _USUAL_EPS, _orders(clues, 1, 2, 3)):
        shape, others = clues.tensors[x].shape, [clues.tensors[each].shape for each in rest]
        dims = len(others[-1]) if others else 1
        # Weights of the input's own shape would make a single row of it, which takes seconds.
        if not 0 < dims < len(shape) + (not others) or (others and others[-1] != shape[-dims:]):
            continue
        rows, weights = _rows(x, dims), [*map(_flat, rest), None, None]
        if len(rest) < 2:
            operands = _taking(rows, weights[0], eps)
            yield Guess("rms_norm", f"rms_norm(eps={eps:g})", _rms_norm, operands)
        if len(set(others)) < 2:
            operands = _taking(rows, *weights[:2], eps)
            yield Guess("layer_norm", f"layer_norm(eps={eps:g})", _layer_norm, operands)
        elif others[0] == shape and x < rest[0]:
            operands = _taking(rows, _rows(rest[0], dims), weights[1], eps)
            name = f"add_rms_norm(eps={eps:g})"
            yield Guess("add_rms_norm", name, _add_rms_norm, operands, is_one_call=False)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight, eps), total


def _swiglus(clues: Clues) -> Iterator[Guess]:
    for gate, up in _orders(clues, 2):
        if clues.tensors[gate].shape == clues.tensors[up].shape != ():
            operands = _taking(_rows(gate), _rows(up))
            yield Guess("swiglu", "swiglu", _swiglu, operands, is_one_call=False)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _losses(clues: Clues) -> Iterator[Guess]:
    for x, *weight, targets in _orders(clues, 3 if clues.has_products else 2):
        rows, classes = clues.tensors[x], clues.tensors[targets]
        if classes.dtype != torch.int64 or not rows.dim() or classes.shape != rows.shape[:-1]:
            continue
        if weight and clues.tensors[weight[0]].dim() != 2:
            continue
        count = len(clues.tensors[weight[0]]) if weight else rows.shape[-1]
        # One that is out of range would fault the GPU.
        if not (((classes >= 0) & (classes < count)) | (classes == _IGNORED)).all():
            continue
        kind = "linear_cross_entropy" if weight else "cross_entropy"
        plain = _linear_cross_entropy if weight else _cross_entropy
        for how in ("none", "mean", "sum"):
            operands = _taking(_rows(x), *map(_whole, weight), _flat(targets), how)
            yield Guess(kind, f"{kind}({how})", plain, operands, is_one_call=not weight)


def _cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    return F.cross_entropy(logits, targets, reduction=reduction)


def _linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, reduction: str) -> Tensor:
    return _cross_entropy(F.linear(x, weight), targets, reduction)


def _selections(clues: Clues) -> Iterator[Guess]:
    x, *rest = clues.tensors
    if not (x.is_floating_point() and x.dim()):
        return
    if {"sort", "cumsum", "multinomial"} <= clues.steps and "topk" not in clues.steps:
        given = [each for each in clues.numbers if 0 < each < 1]
        if [each.shape for each in rest] == [x.shape[:-1]] or (given and not rest):
            is_logits = bool(clues.steps & {"_softmax", "exp"})
            operands = _taking(_rows(0), _flat(1) if rest else given[0], is_logits)
            yield Guess("top_p", "top_p", _any_token, operands, False, is_random=True)
    elif clues.steps & {"topk", "sort"} and not rest and clues.shapes[0]:
        k = clues.shapes[0][-1]
        yield Guess("topk", f"topk({k})", torch.topk, _taking(_rows(0), k))


def _any_token(rows: Tensor, p: Tensor | float, is_logits: bool) -> Tensor:
    """Returns a result of the right form, whose values are not used."""
    return rows.argmax(-1)


def _gated_deltas(clues: Clues) -> Iterator[Guess]:
    wide, narrow = (
        [at for at, each in enumerate(clues.tensors) if each.dim() == dims] for dims in (4, 3)
    )
    if len(wide) not in (3, 4) or len(narrow) != 2 or len(wide) + 2 != len(clues.tensors):
        return
    # The log of a decay is never above zero.
    narrow.sort(key=lambda at: float(clues.tensors[at].max()))
    q, state = clues.tensors[wide[0]], _whole(wide[3]) if wide[3:] else None
    # There are usually more tokens than heads.
    layouts = (False, True) if q.shape[1] >= q.shape[2] else (True, False)
    for heads_first, scale in itertools.product(layouts, (q.shape[-1] ** -0.5, 1.0)):
        each_token = [functools.partial(_by_token, heads_first, at) for at in (*wide[:3], *narrow)]
        operands, name = _taking(*each_token, scale, state), f"gated_delta(scale={scale:g})"
        yield Guess("gated_delta", name, _gated_delta, operands, False, heads_first=heads_first)


def _by_token(heads_first: bool, position: int, tensors: list[Tensor]) -> Tensor:
    return tensors[position].transpose(1, 2) if heads_first else tensors[position]


def _gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(v)
    if state is None:
        state = q.new_zeros(len(q), *q.shape[2:], v.shape[-1])
    state = state.float()
    for at in range(1 if q.is_meta else q.shape[1]):
        query, key, value = (each[:, at, :, None].float() for each in (q, k, v))
        state = state * g[:, at, :, None, None].float().exp()
        state = state + key.mT * (beta[:, at, :, None, None] * (value - key @ state))
        out[:, at] = (query @ state)[:, :, 0] * scale
    return out, state
