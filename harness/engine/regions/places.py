"""Follows where a model is as it runs: in which module, in its optimiser, in prefill or decode."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.engine.tensors import Inputs, data_in, models_in

PREFILL, DECODE = "prefill", "decode"
_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")


@dataclass(frozen=True)
class Place:
    """One call of one module, or one step of an optimiser."""

    module: str = ""  # empty for the model itself
    call: int = 0
    is_backward: bool = False
    is_optimiser: bool = False


class Follower:
    def __init__(self, inputs: Inputs) -> None:
        self._names = {
            id(module): name
            for model in models_in(inputs)
            for name, module in model.named_modules()
        }
        self._stack, self._calls = [Place()], itertools.count(1)
        # A call of a module from outside any other is a stage, and so is what lies between two.
        self.stage = 0
        self._tokens: dict[int, tuple[Module, int, int]] = {}  # a stage's batch and length
        self.decoded: set[int] = set()  # the stages that were steps of decoding

    @property
    def place(self) -> Place:
        return self._stack[-1]

    def batch_in(self, stage: int) -> int | None:
        return self._tokens[stage][1] if stage in self._tokens else None

    def phases(self) -> list[str]:
        """Returns each stage's phase, or nothing unless the call generates."""
        calls = Counter(module for module, _, _ in self._tokens.values())
        if not any(calls[self._tokens[stage][0]] > 1 for stage in self.decoded):
            return []
        is_decode = (self.decoded & {stage, stage - 1} for stage in range(self.stage + 1))
        return [DECODE if each else PREFILL for each in is_decode]

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
            register_optimizer_step_pre_hook(self._enter_step),
            register_optimizer_step_post_hook(self._leave_step),
        ):
            yield

    def _enter(self, module: Module, _: Any) -> None:
        self.stage += len(self._stack) == 1
        name = self._names.get(id(module)) or self.place.module
        self._stack.append(Place(name, next(self._calls)))

    def _leave(self, module: Module, args: Any, *rest: Any) -> None:
        self._stack.pop()
        if len(self._stack) > 1:
            return
        # After an error, torch passes no keywords.
        if len(rest) > 1 and (tokens := _tokens_in(args, rest[0])) is not None:
            batch, length = tokens.shape[:2]
            self._tokens[self.stage] = module, batch, length
            # Without a cache, a step has one token more than the one before.
            if length == 1 or self._tokens.get(self.stage - 2) == (module, batch, length - 1):
                self.decoded.add(self.stage)
        self.stage += 1

    def _enter_step(self, optimiser: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Enters an optimiser's step. The closure that it may call is none of its work."""

        def outside(closure: Any) -> Any:
            def call() -> Any:
                self._stack.append(Place())
                try:
                    return closure()
                finally:
                    self._stack.pop()

            return call if callable(closure) else closure

        self._stack.append(Place(type(optimiser).__name__, next(self._calls), is_optimiser=True))
        closure = {"closure": outside(kwargs["closure"])} if "closure" in kwargs else {}
        return (*args[:1], *map(outside, args[1:2]), *args[2:]), kwargs | closure

    def _leave_step(self, *_: Any) -> None:
        self._stack.pop()


def _tokens_in(args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Returns the tokens that a module was given, if it was given any."""
    named = [kwargs[name] for name in _TOKENS if isinstance(kwargs.get(name), torch.Tensor)]
    given = [each for each in data_in([args, kwargs])[:1] if not each.is_floating_point()]
    return next((each for each in (*named, *given) if each.dim() > 1), None)
