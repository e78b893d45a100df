"""Cuts and times a model of the caller's, for `harness.rank`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.core.events import ModelCut, Sink
from harness.core.request import Request
from harness.core.spec import Sources, Spec
from harness.core.work import Work
from harness.engine.live.device import made_current, opened
from harness.engine.live.keeping import Kept
from harness.engine.live.reaching import outermost_models, reachable
from harness.engine.live.shapes import shape_of
from harness.engine.tensors import Inputs, data_in, tensors_in
from harness.engine.trials.settings import applied
from harness.engine.trials.survey import OwnCalls, cut_model, naming_the_line, time_model
from harness.system.errors import BadInput

_NO_GRADIENT = "does not require grad"  # as torch says when `backward()` runs under `no_grad`


class LiveModel:
    """A model or a step, with its inputs. A survey leaves all of the caller's state as it was."""

    def __init__(
        self, model: Callable[..., Any], inputs: Inputs, kwargs: Mapping[str, Any]
    ) -> None:
        # The models come first among the inputs, which gives the regions their modules' names.
        models = outermost_models(reachable([model]))
        count, names = len(models), list(kwargs)

        def reference(*given: Any) -> Any:
            keywords = dict(zip(names, given[count + len(inputs) :], strict=True))
            return model(*given[count : count + len(inputs)], **keywords)

        self._model, self._inputs = model, (*models, *inputs, *kwargs.values())
        self._reference: Callable[..., Any] = reference
        self._name = getattr(model, "__name__", type(model).__name__).strip("<>")
        self._own: OwnCalls = {}
        self.where = device_of(self._inputs)

    def survey(self, request: Request, has_tf32: bool, timed: bool, send: Sink) -> None:
        request = dataclasses.replace(
            request, task=dataclasses.replace(request.task, name=self._name)
        )
        spec = Spec(request, Sources("", {}), "fp32", shape_of(data_in(self._inputs)), Work())
        kept = Kept(self._model, self._inputs)
        with made_current(self.where), applied(request, self.where), kept.restoring():
            with naming_the_line():
                send(cut := self._cut(spec, has_tf32, timed, kept))
            if timed:
                device = opened(self.where)[0]
                time_model(cut, self._own, self._reference, self._inputs, device, send)
                device.release_memory()

    def _cut(self, spec: Spec, has_tf32: bool, timed: bool, kept: Kept) -> ModelCut:
        """Cuts the call without gradients, unless it asks for them."""
        cut = functools.partial(cut_model, is_timed=timed, own=self._own, recording=kept)
        try:
            with kept.restoring():
                if not kept.optimisers:
                    return cut(self._reference, self._inputs, spec, has_tf32)
        except RuntimeError as error:
            if _NO_GRADIENT not in str(error):
                raise
        self._reference = torch.enable_grad()(self._reference)
        with kept:
            self._reference(*self._inputs)  # an optimiser makes its state in its first step
        return cut(self._reference, self._inputs, spec, has_tf32)


def device_of(inputs: Inputs) -> torch.device:
    """Returns the one device that a model and its inputs are on."""
    places = {each.device for each in tensors_in(inputs) if each.device.type != "cpu"}
    if len(places) > 1:
        raise BadInput("the model's tensors are on several devices, and it is measured on one.")
    return next(iter(places), torch.device("cpu"))
