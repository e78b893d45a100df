"""A function that is compiled with kernels, and that can stand as a module's `forward`."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.core.regions import KernelUse, without_masks
from harness.engine import internals
from harness.engine.kernels.compiling import with_own_code
from harness.engine.swapping.backend import Backend


class Optimized:
    """Calls the function through the backend or, without one, as it is."""

    def __init__(self, function: Callable[..., Any], backend: Backend | None) -> None:
        # transformers reads the signature, to decide what `generate()` passes.
        self.__wrapped__, self.__signature__ = function, inspect.signature(function)
        self._backend, self._has_run = backend, False
        entry = with_own_code("optimized", function)
        self._compiled = torch.compile(entry, backend=backend) if backend else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._compiled is None:
            return self.__wrapped__(*args, **kwargs)
        with internals.serving_a_model():
            result = self._compiled(*args, **kwargs)
        if not self._has_run:
            self._has_run = True
            self._warn_if_idle()
        return result

    def uses(self) -> list[KernelUse]:
        return [each.use() for each in self._backend.tallies.values()] if self._backend else []

    def report(self) -> str:
        """Returns, for each kernel, where it matched, how often it ran, and why not elsewhere."""
        if not self._backend:
            return "The model runs as it is, since that was faster than compiling it."
        lines = [line for each in self.uses() for line in each.lines]
        lines = lines or ["There are no kernels: Inductor compiles all of the model."]
        masks = self._backend.causal_masks
        return "\n".join([*lines, *([without_masks(masks)] if masks else [])])

    def _warn_if_idle(self) -> None:
        uses = self.uses()
        if uses and not any(each.places or each.faults for each in uses):
            message = f"no kernel was put into the model at its first call.\n{self.report()}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimized":
        return Optimized(copy.deepcopy(self.__wrapped__, memo), self._backend)

    def __reduce__(self) -> Any:
        """Pickles the plain function, so that a saved model loads without the harness."""
        return copy.copy, (self.__wrapped__,)


@contextlib.contextmanager
def as_it_was(model: torch.nn.Module) -> Iterator[None]:
    """Takes each Optimized out of the model for a while."""
    held = {e: e.forward for e in model.modules() if isinstance(e.forward, Optimized)}
    for module, optimized in held.items():
        module.forward = optimized.__wrapped__
    try:
        yield
    finally:
        for module, optimized in held.items():
            module.forward = optimized


def put_into(model: torch.nn.Module, backend: Backend | None) -> None:
    """Makes the model's `forward` an Optimized, and that of each part that can generate.

    A wrapper such as PEFT's passes `generate()` on to a model within, which calls itself.
    """
    for module in model.modules():
        if module is model or hasattr(type(module), "generate"):
            forward = module.forward
            plain = forward.__wrapped__ if isinstance(forward, Optimized) else forward
            module.forward = Optimized(plain, backend)
