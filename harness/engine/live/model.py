"""Cuts and times a model of the caller's, for `harness.rank`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.core.events import Sink
from harness.core.request import Request
from harness.core.spec import Sources, Spec
from harness.core.work import Work
from harness.engine.live.device import made_current, opened
from harness.engine.live.shapes import shape_of
from harness.engine.tensors import Inputs, data_in, models_in, tensors_in
from harness.engine.trials.settings import applied
from harness.engine.trials.survey import cut_model, naming_the_line, time_model
from harness.system.errors import BadInput


class LiveModel:
    """A model with its inputs. A survey leaves its buffers, such as running means, unchanged."""

    def __init__(self, model: Callable[..., Any], inputs: Inputs) -> None:
        is_module = isinstance(model, torch.nn.Module)
        self._inputs = (model, *inputs) if is_module else inputs
        self._reference = (lambda own, *rest: own(*rest)) if is_module else model
        self._name = getattr(model, "__name__", type(model).__name__).strip("<>")
        self.where = device_of(self._inputs)

    def survey(self, request: Request, has_tf32: bool, timed: bool, send: Sink) -> None:
        request = dataclasses.replace(
            request, task=dataclasses.replace(request.task, name=self._name)
        )
        spec = Spec(request, Sources("", {}), "fp32", shape_of(data_in(self._inputs)), Work())
        with made_current(self.where), applied(request, self.where), keeping_buffers(self._inputs):
            self._survey(spec, has_tf32, timed, send)

    def _survey(self, spec: Spec, has_tf32: bool, timed: bool, send: Sink) -> None:
        with naming_the_line():
            send(cut := cut_model(self._reference, self._inputs, spec, has_tf32, is_timed=timed))
        if timed:
            device = opened(self.where)[0]
            time_model(cut, self._reference, self._inputs, device, send)
            device.release_memory()


def device_of(inputs: Inputs) -> torch.device:
    """Returns the one device that a model and its inputs are on."""
    places = {each.device for each in tensors_in(inputs) if each.device.type != "cpu"}
    if len(places) > 1:
        raise BadInput("the model's tensors are on several devices, and it is measured on one.")
    return next(iter(places), torch.device("cpu"))


@contextlib.contextmanager
def keeping_buffers(inputs: Inputs) -> Iterator[None]:
    """Puts back the models' buffers at the end, also those that a call has replaced."""
    modules = [module for model in models_in(inputs) for module in model.modules()]
    kept = [
        (module, name, buffer, buffer.clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, before in kept:
            setattr(module, name, buffer)
            buffer.copy_(before)
