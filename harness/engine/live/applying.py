"""Checks and times a model of the caller's with kernels in it, for `harness.apply`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.core.events import Sink
from harness.core.regions import Form, ModelTime
from harness.core.spec import Sources, Spec
from harness.engine.internals import tree_map
from harness.engine.live.device import made_current, opened
from harness.engine.live.keeping import Kept
from harness.engine.live.model import device_of
from harness.engine.swapping.backend import Backend
from harness.engine.swapping.optimized import as_it_was, put_into
from harness.engine.swapping.package import Package
from harness.engine.swapping.trial import FormsTrial
from harness.engine.tasks.sizing import dtype_of
from harness.engine.tasks.sources import folder_with
from harness.engine.trials.settings import applied
from harness.system.errors import BadInput
from harness.system.folders import cache_folder

_KEPT = (torch.Tensor, torch.nn.Module)


class LiveTrial:
    """A model with its inputs, and the caller's own functions by region."""

    def __init__(
        self,
        model: Any,
        inputs: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        functions: Mapping[str, Callable[..., Any]],
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"apply() takes a torch.nn.Module, not a {type(model).__name__}.")
        self._model, self._inputs, self._functions = model, (model, inputs, dict(kwargs)), functions
        self.where = device_of(self._inputs)
        self._backends: dict[str, Backend] = {}

    def times(
        self, spec: Spec, sources: Sources, kernels: dict[str, str], send: Sink
    ) -> dict[str, ModelTime]:
        """Times each form, and leaves the model and its inputs as they were."""
        package = Package(folder_with(sources, cache_folder()), self.where.type)
        model, *given = self._inputs
        spec = dataclasses.replace(spec, dtype=dtype_of(self._inputs))
        with made_current(self.where), applied(spec.request, self.where):
            inputs = model, *tree_map(_own_tensor, given)
            device = opened(self.where)[0]
            trial = FormsTrial(_called, inputs, spec, device, send, _renewed)
            with as_it_was(self._model), (kept := Kept(_called, (model,))).restoring():
                with kept.restoring(), kept:  # it learns what the call writes to
                    _called(*_renewed(inputs))
                trial.run(package, {**kernels, **self._functions})
        self._backends = trial.backends
        return trial.times

    def ship(self, form: Form) -> None:
        """Makes the model run in this form from now on."""
        backend = self._backends.get(form.name)
        for tally in backend.tallies.values() if backend else ():
            tally.calls = tally.backward_calls = 0
        put_into(self._model, backend)


def _called(model: torch.nn.Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*inputs, **kwargs)


def _own_tensor(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _renewed(inputs: Any) -> Any:
    """Returns the inputs with a new copy of each object that a call could change, as a cache."""
    return tree_map(lambda leaf: leaf if isinstance(leaf, _KEPT) else copy.deepcopy(leaf), inputs)
