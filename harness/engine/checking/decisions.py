"""Runs a reference with a say in its decisions.

A decision is an operator whose result jumps when a value moves a little: one that selects (argmax,
top-k, sort), compares or rounds. Where the value is within rounding error of the jump, either
result is right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.engine.internals import TorchDispatchMode, dense_parts, is_mutating, storage_id
from harness.engine.tensors import Inputs, tensors_in

# With the dimensions that a pooling's indices count through.
_POOLING = {
    f"{kind}{n}d{end}": n
    for n in (2, 3)
    for kind, end in (("max_pool", "_with_indices"), ("adaptive_max_pool", ""))
}
_SELECTING = (
    "argmax",
    "argmin",
    "max.dim",
    "min.dim",
    "median.dim",
    "kthvalue",
    "topk",
    "sort",
    *_POOLING,
)
_COMPARING = ("gt", "ge", "lt", "le", "sign", "sgn")
_ROUNDING = ("round", "floor", "ceil", "trunc")
_BINNING = ("floor_divide", "bucketize", "searchsorted")
# These pass values on without rounding them.
_EXACT = (
    *("clone", "cat", "stack", "index", "index_select", "gather", "embedding", "repeat", "flip"),
    *("abs", "neg", "relu", "clamp", "clamp_min", "clamp_max", "masked_fill", "where"),
    *("max", "min", "amax", "amin", "maximum", "minimum", "topk", "sort", "tril", "triu"),
)


@dataclass(frozen=True)
class Decision:
    number: int  # within the run
    name: str
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_rounded: bool  # its operands were computed, and are not just the inputs' own values

    @property
    def operand(self) -> Tensor:
        operand: Tensor = self.args[0]
        return operand

    @property
    def selects(self) -> bool:
        return self.name in _SELECTING

    @property
    def pools(self) -> bool:
        return self.name in _POOLING

    @property
    def compares(self) -> bool:
        return self.name in _COMPARING

    def setting(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def dim(self) -> int | None:
        """Returns the dimension of a selection, or None if it is over all elements."""
        if self.pools:
            return -1
        position = 2 if self.name in ("topk", "kthvalue") else 1
        dim: int | None = self.setting(position, "dim", None if "arg" in self.name else -1)
        return dim

    def choice(self, operand: Tensor | None = None) -> Tensor:
        """Returns the indices, or else the result, for its own operand or for another."""
        result = self.func(
            self.operand if operand is None else operand, *self.args[1:], **self.kwargs
        )
        choice: Tensor = result[1] if isinstance(result, tuple) else result
        return choice

    def along(self, indices: Tensor) -> tuple[Tensor, Tensor, int]:
        """Returns the operand and the indices as `gather` takes them, and the dimension."""
        if self.dim is None:
            return self.operand.flatten(), indices.flatten(), 0
        if self.pools:
            first = -_POOLING[self.name]
            return self.operand.flatten(first), indices.flatten(first), -1
        keeps = indices.dim() == self.operand.dim()
        return self.operand, indices if keeps else indices.unsqueeze(self.dim), self.dim

    def result(self, choice: Tensor) -> Any:
        if self.name.startswith("arg"):
            return choice.clone()
        if self.selects:
            operand, indices, dim = self.along(choice)
            return operand.gather(dim, indices).reshape(choice.shape), choice.clone()
        keeps_dtype = choice.is_floating_point() and self.name != "_to_copy"
        return choice.to(self.operand.dtype if keeps_dtype else choice.dtype, copy=True)


Decide = Callable[[Decision], Tensor]  # gives the choice


def run_deciding(reference: Callable[..., Any], inputs: Inputs, decide: Decide) -> Any:
    # A reference may call torch.compile itself.
    with torch.compiler.set_stance("force_eager"), _Deciding(inputs, decide):
        return reference(*inputs)


class _Deciding(TorchDispatchMode):
    def __init__(self, inputs: Inputs, decide: Decide) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._decide, self._count = decide, 0
        # For each storage whose values come from floating-point inputs, whether they were rounded.
        self._rounded = dict.fromkeys(_floating_storages(inputs), False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        given = _floating_storages([args, kwargs])
        data = [self._rounded[each] for each in given if each in self._rounded]
        if _is_decision(name, args, kwargs, has_data=bool(data)):
            plain = (
                getattr(getattr(torch.ops.aten, name), _overload(func))
                if is_mutating(func)
                else func
            )
            decision = Decision(self._count, name, plain, tuple(args), kwargs, any(data))
            self._count += 1
            result = decision.result(self._decide(decision))
            result = args[0].copy_(result) if is_mutating(func) else result
        else:
            result = func(*args, **kwargs)
        for storage in _floating_storages(result):
            if storage in given and not is_mutating(func):
                continue  # a view
            self._rounded.pop(storage, None)
            if data and not name.endswith("_like") and not name.startswith("new_"):
                self._rounded[storage] = any(data) or not _is_exact(name, args, result)
        return result


def _name(func: Any) -> str:
    name = str(func.overloadpacket.__name__).removesuffix("_")
    return f"{name}.dim" if name in ("max", "min", "median") and _overload(func) == "dim" else name


def _overload(func: Any) -> str:
    return str(func.__name__).partition(".")[2]


def _floating_storages(tree: Any) -> list[int]:
    parts = (part for each in tensors_in(tree) for part in dense_parts(each))
    return [storage_id(part) for part in parts if part.is_floating_point()]


def _is_exact(name: str, args: Any, result: Any) -> bool:
    if name == "_to_copy":
        return bool(result.itemsize >= args[0].itemsize)
    return name.removesuffix(".dim") in _EXACT


def _is_decision(name: str, args: Any, kwargs: dict[str, Any], has_data: bool) -> bool:
    operand = args[0] if args else None
    if not isinstance(operand, Tensor) or not operand.numel() or {"out", "values"} & set(kwargs):
        return False
    if not operand.is_floating_point():
        # An argmax of integers is how one asks for the first of them.
        return name in ("topk", "sort") and not kwargs.get("stable") and operand.dim() > 0
    if not has_data:
        return False
    target = kwargs.get("dtype") if name == "_to_copy" else None
    if target and target.is_floating_point:
        return bool(target.itemsize == 1 < operand.itemsize)
    if name in _ROUNDING or (target and not target.is_complex and target != torch.bool):
        return operand.itemsize > 1 and not torch.equal(operand, operand.round())
    return name in (*_COMPARING, *_BINNING) or (name in _SELECTING and operand.dim() > 0)
