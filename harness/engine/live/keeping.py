"""Puts back all of the caller's state that running a model or a training step has changed."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from harness.engine.graph.effects import written_by
from harness.engine.internals import (
    TorchDispatchMode,
    calls_subgraph,
    dense_parts,
    reserving_id,
    storage_id,
)
from harness.engine.live.reaching import reachable
from harness.engine.regions.own_kernels import launching_as_operators
from harness.engine.tensors import data_in

_STATEFUL = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    torch.Generator,
)


class Kept(TorchDispatchMode):
    """The state behind a function and its inputs, as it was when this was made.

    A model's weights are too large to copy on a guess. Those of no optimiser are copied just
    before an operator writes to them, as is any other tensor, while this is entered as a mode.
    """

    supports_higher_order_operators = True  # such as flex_attention, which writes to no input

    def __init__(self, function: Any, inputs: Any, with_data: bool = True) -> None:
        """Without `with_data`, the values of inputs that no module holds are not copied ahead."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo: list[Callable[[], Any]] = []
        self._known: dict[int, object] = {}  # the storages that are copied, or that are new
        self._leaves: dict[int, Tensor] = {}
        self._while_entered = contextlib.ExitStack()
        owners = [each for each in reachable([function]) if isinstance(each, _STATEFUL)]
        given = reachable([inputs], through_functions=False)
        if not with_data:
            for each in given:
                if isinstance(each, Tensor) and each.is_leaf and each.requires_grad:
                    self._keep_leaf(each)
            given = [each for each in given if isinstance(each, _STATEFUL)]
        held = reachable([*owners, *given], through_functions=False)
        self.optimisers = [each for each in held if isinstance(each, torch.optim.Optimizer)]
        for each in held:
            self._keep(each)
        for group in (group for each in self.optimisers for group in each.param_groups):
            for weight in group["params"]:
                self._keep_values(weight)
        self._keep_random_state()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Puts it all back at the end, also after an error or Ctrl-C."""
        try:
            yield
        finally:
            for undo in self._undo:
                undo()

    def __enter__(self) -> Any:
        self._while_entered.enter_context(launching_as_operators())  # a Triton kernel writes too
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._while_entered.close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = data_in([args, kwargs])
        for each in operands:
            if each.is_leaf and each.requires_grad:
                self._keep_leaf(each)
        for each in () if calls_subgraph(func) else written_by(func, args, kwargs or {}):
            self._keep_values(each)
        result = func(*args, **(kwargs or {}))
        given = {storage_id(part) for each in operands for part in dense_parts(each)}
        for part in (part for each in data_in(result) for part in dense_parts(each)):
            if storage_id(part) not in given:
                self._known.setdefault(storage_id(part), reserving_id(part))
        return result

    def _keep(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.is_leaf:
                self._keep_leaf(value)
            if not isinstance(value, torch.nn.Parameter):
                self._keep_values(value)
        elif isinstance(value, torch.Generator):
            state = value.get_state()
            self._undo.append(lambda: value.set_state(state))
        elif isinstance(value, list):
            items = list(value)
            self._undo.append(lambda: value.__setitem__(slice(None), items))
        elif isinstance(value, dict):
            entries = dict(value)
            self._undo.append(lambda: _refill(value, entries))

    def _keep_leaf(self, leaf: Tensor) -> None:
        """Keeps which data and which gradient it has, and whether it takes one."""
        if id(leaf) in self._leaves or leaf.is_inference():
            return
        self._leaves[id(leaf)] = leaf
        data, gradient, is_trained = leaf.data, leaf.grad, leaf.requires_grad
        if gradient is not None:
            self._keep_values(gradient)

        def undo() -> None:
            leaf.data, leaf.grad = data, gradient
            leaf.requires_grad_(is_trained)

        self._undo.append(undo)

    def _keep_values(self, tensor: Tensor) -> None:
        for part in dense_parts(tensor):
            if storage_id(part) not in self._known and not part.is_meta:
                storage = part.untyped_storage()
                before = torch.UntypedStorage(storage.nbytes()).copy_(storage)  # on the host
                self._known[storage_id(part)] = storage
                self._undo.append(lambda into=storage, saved=before: into.copy_(saved))  # type: ignore[misc]

    def _keep_random_state(self) -> None:
        """Keeps Python's and NumPy's. Torch's is kept with the request's other settings."""
        state = random.getstate()
        self._undo.append(lambda: random.setstate(state))
        if numpy := sys.modules.get("numpy"):
            numpy_state = numpy.random.get_state()
            self._undo.append(lambda: numpy.random.set_state(numpy_state))


def _refill(entries: dict[Any, Any], before: dict[Any, Any]) -> None:
    # One that is as it was is not touched, since its class may forbid writing.
    if list(entries) != list(before) or any(entries[key] is not before[key] for key in before):
        entries.clear()
        entries.update(before)
