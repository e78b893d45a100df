"""Records a model, with the module that ran each step and the values that each step read."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.patterns import Pattern, find_patterns
from harness.engine.graph.recording import record
from harness.engine.graph.steps import Buffer, Graph, State, Step, View
from harness.engine.internals import fused_attention, without_function_modes
from harness.engine.regions.values import Sample, sample_of
from harness.engine.tensors import Inputs, models_in
from harness.system.errors import BadInput


@dataclass(frozen=True)
class Place:
    """One call of one module."""

    module: str = ""  # empty for the model itself
    call: int = 0
    is_backward: bool = False


class Watched:
    def __init__(self, reference: Callable[..., Any], inputs: Inputs, has_tf32: bool) -> None:
        self._names = {
            id(module): name
            for model in models_in(inputs)
            for name, module in model.named_modules()
        }
        self.faults: list[str] = []  # the harness's own, in looking for patterns
        # The gradient of a whole call cannot be followed.
        for whole_calls in (True, False):
            self.places: dict[Step, Place] = {}
            self.on_the_host: set[Buffer] = set()
            self._samples: dict[State, Sample] = {}
            self._stack, self._whole_calls = [Place()], whole_calls
            with contextlib.suppress(_Gradient), self._following_modules(), _FusedOnMeta():
                self.graph: Graph = record(
                    lambda: reference(*inputs), inputs, has_tf32, whole_calls, self._on_step
                )
                break

    @functools.cached_property
    def patterns(self) -> list[Pattern]:
        return find_patterns(self.graph, self.faults)

    def sample_of(self, view: View) -> Sample | None:
        """Returns what it held, or None if the model was recorded without the values."""
        if sample := self._samples.get(view.state):
            return sample
        if view.constant:
            whole = view.seen_as(self.graph.bases[view.buffer][0])
            with contextlib.suppress(Unknown), without_function_modes():
                return sample_of(view, evaluate(self.graph, whole))
        return None

    def _on_step(self, step: Step, tensors: list[torch.Tensor]) -> None:
        if step.is_backward and self._whole_calls:
            raise _Gradient
        if step.is_backward:
            forward = self.places.get(step.forward, Place()) if step.forward else Place()
            self.places[step] = Place(forward.module, forward.call, is_backward=True)
        else:
            self.places[step] = self._stack[-1]
        for view, tensor in zip(step.operands, tensors, strict=True):
            if tensor.layout != torch.strided:
                raise BadInput("a model with sparse tensors cannot be cut into regions.")
            if tensor.device.type == "cpu":
                self.on_the_host.add(view.buffer)
            state = view.buffer, view.source
            if state not in self._samples and view.elements and not tensor.is_meta:
                with without_function_modes(), torch.no_grad():
                    self._samples[state] = sample_of(view, tensor)

    @contextlib.contextmanager
    def _following_modules(self) -> Iterator[None]:
        calls = itertools.count(1)

        def enter(module: Module, _: Any) -> None:
            name = self._names.get(id(module), self._stack[-1].module)
            self._stack.append(Place(name, next(calls)))

        def leave(*_: Any) -> None:
            self._stack.pop()

        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
        ):
            yield


class _Gradient(Exception):
    pass


class _FusedOnMeta(TorchFunctionMode):
    """On meta tensors torch spells attention out, which no GPU would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention and args and args[0].is_meta:
            with contextlib.suppress(TypeError):
                return _fused(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _fused(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> torch.Tensor:
    if query.dim() != 4 or query.shape[-1] != value.shape[-1]:
        raise TypeError
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    return fused_attention(query, key, value, is_causal=is_causal, attn_mask=mask)
