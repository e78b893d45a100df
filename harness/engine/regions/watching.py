"""Records a model, with the module that ran each step and the values that each step read."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.patterns import Pattern, find_patterns
from harness.engine.graph.recording import record
from harness.engine.graph.steps import Buffer, Graph, State, Step, View
from harness.engine.internals import fused_attention, without_function_modes
from harness.engine.regions.generating import weights_of
from harness.engine.regions.optimisers import Update, Updates
from harness.engine.regions.own_kernels import OwnKernels, launching_as_operators
from harness.engine.regions.places import Follower, Place
from harness.engine.regions.values import Sample, sample_of
from harness.engine.tensors import Inputs
from harness.system.errors import BadInput


class Watched:
    def __init__(
        self, reference: Callable[..., Any], inputs: Inputs, has_tf32: bool, may_skip: bool = True
    ) -> None:
        """Records a call. If it generates and `may_skip`, few of its steps stand for all."""
        self.faults: list[str] = []  # the harness's own, in looking for patterns
        self._whole_calls, self._weights = True, list[int]()
        self._may_skip, call = may_skip, functools.partial(reference, *inputs)
        while True:
            try:
                self._record(call, inputs, has_tf32)
            except _Gradient:  # that of a whole call cannot be followed
                self._whole_calls = False
            except _Generation:
                self._weights, self._may_skip = weights_of(call, inputs), False
            else:
                if len(self._weights) in (0, self._follower.stage + 1):
                    break
                self._weights = []  # it took another number of steps this time
        self._phases = [] if self.graph.has_backward else self._follower.phases()

    def _record(self, call: Callable[[], Any], inputs: Inputs, has_tf32: bool) -> None:
        self.places: dict[Step, Place] = {}
        self.on_the_host: set[Buffer] = set()
        self.updates: dict[Step, Update] = {}  # of the steps of torch's own optimisers
        self._samples: dict[State, Sample] = {}
        self._stages: dict[Step, int] = {}
        self._follower, self._own, self._updates = Follower(inputs), OwnKernels(), Updates()
        self.own_kernels = self._own.by_step
        with (
            self._follower.following(),
            self._updates.following(),
            launching_as_operators(),
            _FusedOnMeta(),
        ):
            self.graph: Graph = record(
                call,
                inputs,
                has_tf32,
                self._whole_calls,
                self._on_step,
                is_skipped=lambda: not self._weight_in(self._follower.stage),
            )

    def phase_of(self, step: Step) -> str:
        """Returns whether it is of prefill or of decode, or nothing unless the call generates."""
        return self._phases[self._stages[step]] if self._phases else ""

    def stage_of(self, step: Step) -> int | None:
        """Returns its stage, where steps of different stages must not share a region."""
        return self._stages[step] if self._weights else None

    def calls_of(self, step: Step) -> int:
        """Returns how many steps it stands for, with those that were skipped."""
        return self._weight_in(self._stages[step])

    def _weight_in(self, stage: int) -> int:
        return self._weights[stage] if stage < len(self._weights) else 1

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
            self.places[step] = self._follower.place
        if self._may_skip and len(self._follower.decoded) > 1:
            raise _Generation
        self._stages[step] = self._follower.stage
        self._own.note(step, tensors)
        if self._updates.running:
            self.updates[step] = self._updates.running
        for view, tensor in zip(step.operands, tensors, strict=True):
            if tensor.layout != torch.strided:
                raise BadInput("a model with sparse tensors cannot be cut into regions.")
            if tensor.device.type == "cpu":
                self.on_the_host.add(view.buffer)
            state = view.buffer, view.source
            if state not in self._samples and view.elements and not tensor.is_meta:
                with without_function_modes(), torch.no_grad():
                    self._samples[state] = sample_of(view, tensor)


class _Gradient(Exception):
    pass


class _Generation(Exception):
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
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(()).where(attn_mask, -torch.inf)
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    return fused_attention(query, key, value, mask=mask, is_causal=is_causal)
