"""Records each operator that a reference runs as a Step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.engine.graph import fused, operators
from harness.engine.graph.masks import Constant, hidden_share
from harness.engine.graph.steps import Buffer, Step, View, view_into
from harness.engine.internals import TorchDispatchMode, is_mutating, storage_id, tree_map_only
from harness.engine.tensors import Inputs, dtype_name, tensors_in, torch_dtype
from harness.engine.tf32 import convolution_uses_tf32, matmul_uses_tf32

_ELEMENTWISE = ("_to_copy", "clone", "copy", "masked_fill", "where")
# Random picks of more than this share of a table hit the same rows noticeably often.
_FEW_PICKS = 0.04


class Recorder:
    def __init__(self, inputs: Inputs, has_tf32: bool) -> None:
        self.steps: list[Step] = []
        self.forward_steps = 0  # those before a gradient was asked for
        self._has_tf32 = has_tf32
        self._buffers: dict[int, Buffer] = {}
        # With the tensor itself, so that its id stays its own.
        self._constants: dict[int, tuple[torch.Tensor, Constant]] = {}
        self._paused = False
        for tensor in tensors_in(inputs):
            self.view_of(tensor)

    @contextlib.contextmanager
    def recording(self, whole_calls: bool = True) -> Iterator[None]:
        """With `whole_calls`, attention and a recurrent layer are one step each."""
        self._rules = fused.RULES if whole_calls else {}
        with _Functions(self._on_function), _Operators(self._on_operator):
            yield

    def view_of(self, tensor: torch.Tensor) -> View:
        """A tensor that no step has made is an input, or a weight that the reference holds."""
        key, size = storage_id(tensor), tensor.untyped_storage().nbytes()
        if key not in self._buffers:
            self._buffers[key] = Buffer(size, True, dtype_name(tensor.dtype))
        return view_into(self._buffers[key], tensor)

    def _on_function(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Attention and recurrent layers, whose operators differ from device to device."""
        if func is torch.autograd.grad:
            self.forward_steps = len(self.steps)
        rule = self._rules.get(func)
        if rule is None:
            return func(*args, **kwargs)
        self._paused = True
        try:
            call = rule(func, self._constant_or_same, *args, **kwargs)
        finally:
            self._paused = False
        reads = [self.view_of(each) for each in call.operands]
        step = Step("fused", reads, [], False, call.vector_flops, call.matrix_flops)
        step.doubt, step.needs_data = call.doubt, bool(call.doubt)
        self._finish(step, call.operands, tensors_in(call.result), reads[:2], call.by_cudnn)
        return call.result

    def _on_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._paused:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.rstrip("_")
        operands = tensors_in([args, {key: v for key, v in kwargs.items() if key != "out"}])
        reads = [self.view_of(each) for each in operands]
        known_args, known_kwargs = tree_map_only(
            torch.Tensor, self._constant_or_same, (args, kwargs)
        )
        result = func(*args, **kwargs)
        results = tensors_in(result)
        self._note_constant(func, known_args, known_kwargs, result)
        aliases = {storage_id(each) for each in operands} >= {storage_id(each) for each in results}
        if results and aliases and not is_mutating(func):
            return result  # a view
        if name.endswith("_like") or name.startswith("new_"):
            reads = []
        step = Step(name, reads, [], name in _ELEMENTWISE or torch.Tag.pointwise in func.tags)
        size = results[0].numel() if results else 0
        step.vector_flops = operators.vector_flops(name, args, operands, size)
        if operators.is_unmodelled(name, func.namespace):
            step.doubt = f"the FLOPs of {name} are not known"
        if name in ("masked_fill", "where", "add"):
            step.hides = functools.partial(hidden_share, name, _without_data(known_args))
        factors = self._read_partly(step, args, results, is_mutating(func))
        if results:
            self._finish(step, tensors_in([args, kwargs]), results, factors, "convolution" in name)
        return result

    def _read_partly(
        self, step: Step, args: Any, results: list[torch.Tensor], in_place: bool
    ) -> list[View]:
        """Applies the rules of operators that are not plain. Returns a product's two factors."""
        name = step.name
        if name in operators.PRODUCTS:
            step.matrix_flops = operators.matrix_flops(name, args, results[0])
            if name == "convolution":
                step.reads[0].share = operators.convolved_share(args, results[0])
            return [step.reads[position] for position in operators.PRODUCTS[name]]
        if name in operators.GATHERS:
            self._gather(step, args, results[0])
        elif name == "nll_loss_forward":
            step.reads[0].share = args[1].numel() / max(1, args[0].numel())
        elif name in operators.SCATTERS and in_place:
            step.write_share = min(1, operators.picked_by(name, args) / max(1, args[0].numel()))
            step.reads[0].share = step.write_share * operators.adds_to_target(name, args)
        elif name in operators.OVERWRITES and in_place:
            del step.reads[0]
        return []

    def _gather(self, step: Step, args: Any, result: torch.Tensor) -> None:
        table, indices = step.reads[0], tensors_in(args[1:])
        table.share = min(1, result.numel() / max(1, table.elements))
        if len(indices) != 1 or step.name == "gather" or indices[0].dtype == torch.bool:
            return
        if not result.is_meta:
            self._paused = True
            distinct = indices[0].unique().numel() / max(1, indices[0].numel())
            self._paused = False
            table.share = min(1, distinct * result.numel() / max(1, table.elements))
        elif table.share > _FEW_PICKS and id(indices[0]) not in self._constants:
            step.doubt, step.needs_data = "a gather is taken to pick no row twice", True

    def _finish(
        self,
        step: Step,
        operands: list[torch.Tensor],
        results: list[torch.Tensor],
        factors: list[View],
        by_cudnn: bool,
    ) -> None:
        typed = [view for view in step.reads if view.buffer.precision]
        precision = max(typed, key=lambda view: view.elements).buffer.precision if typed else None
        if factors:
            actual = dtype_name(results[0].dtype) or "fp32"
            precision = _wider(*(each.buffer.precision for each in factors)) or actual
            tf32 = convolution_uses_tf32() if by_cudnn else matmul_uses_tf32()
            step.precision = (
                "tf32" if precision == "fp32" and tf32 and self._has_tf32 else precision
            )
            # Eight bits hold a product's factors, but not its sums.
            precision = precision if _width(precision) > 1 else "bf16"
        known = {storage_id(each) for each in operands}
        for tensor in results:
            own = dtype_name(tensor.dtype)
            kept = own and precision and min(own, precision, key=_width)
            if storage_id(tensor) not in known:
                storage = tensor.untyped_storage()
                self._buffers[storage_id(tensor)] = Buffer(storage.nbytes(), False, kept)
            view = self.view_of(tensor)
            view.buffer.writer, view.buffer.precision = step, view.buffer.precision or kept
            step.writes.append(view)
        self.steps.append(step)

    def _constant_or_same(self, tensor: torch.Tensor) -> Constant | torch.Tensor:
        return self._constants.get(id(tensor), (None, tensor))[1]

    def _note_constant(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor):
            return
        unknown = torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__
        if unknown or tensors_in([args, kwargs]):
            self._constants.pop(id(result), None)
        else:
            self._constants[id(result)] = result, Constant(func, args, kwargs, result.shape)


def _without_data(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """So that no real tensor is kept alive."""
    return tuple(None if isinstance(each, torch.Tensor) else each for each in args)


def _width(precision: str) -> int:
    return torch_dtype(precision).itemsize


def _wider(left: str | None, right: str | None) -> str | None:
    return max(filter(None, (left, right)), key=_width, default=None)


Handler = Callable[[Any, Any, Any], Any]


class _Functions(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})
