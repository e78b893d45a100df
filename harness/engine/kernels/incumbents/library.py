"""The task's vendor or framework call. One that reaches attention is tried with each backend."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from harness.engine.graph.obstacles import REFUSALS, Mismatch
from harness.engine.graph.rewriting import one_call
from harness.engine.kernels.guessing.guesses import guesses_for
from harness.engine.kernels.guessing.matching import clues_of, first_match, possible_attentions
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.recorded import Shortfall
from harness.engine.tasks.task import LIBRARY_FORMS

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# How torch says that the chosen backend does not take these inputs.
_NO_BACKEND = ("No available kernel", "No viable backend")


def implementations(problem: Problem) -> list[Implementation]:
    if problem.built_in and not problem.task.library:
        raise NotApplicable("the task has no library call")
    if forms := problem.task.names.get(LIBRARY_FORMS):
        return [Implementation(f"library.{name}", call) for name, call in forms.items()]
    named = problem.task.library
    library = Implementation("library", named) if named else _matching_call(problem)
    library = dataclasses.replace(library, shortfall=Shortfall())
    if not _reaches_attention(library.call, problem):
        return [library]
    return [
        dataclasses.replace(
            library, name=f"library.{name}", context=functools.partial(_only, backend)
        )
        for name, backend in _BACKENDS.items()
    ]


def _matching_call(problem: Problem) -> Implementation:
    """Returns the one call that the graph is or, failing that, one that gives its answer."""
    recorded = problem.recorded
    with contextlib.suppress(Mismatch, *REFUSALS):
        name, program = one_call(recorded.graph, recorded.patterns, problem.device)
        call = recorded.called_with_inputs(program.function())
        if problem.accepts(call(*problem.inputs)):
            return Implementation("library", call, call_name=name)
    inputs, forms = problem.inputs, problem.forms()
    others = guesses_for(clues_of(recorded.graph, inputs, forms))
    tried = [*possible_attentions(inputs), *(each for each in others if each.is_one_call)]
    if match := first_match(tried, inputs, forms, problem.accepts):
        call = match.calling(match.guess.plain)
        return Implementation("library", call, call_name=match.guess.name, is_guess=True)
    raise NotApplicable("the task names no library call, and none that was tried matches it")


@contextlib.contextmanager
def _only(backend: SDPBackend) -> Iterator[None]:
    with sdpa_kernel(backend), warnings.catch_warnings():
        # Torch warns once for each backend that is switched off.
        warnings.simplefilter("ignore", UserWarning)
        try:
            yield
        except RuntimeError as error:
            if any(refusal in str(error) for refusal in _NO_BACKEND):
                raise NotApplicable("this backend does not take these inputs here") from error
            raise


class _Attention(BaseException):
    """Stops the call before any backend runs. No `except Exception` in the task catches it."""


class _StopAtAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            raise _Attention
        return func(*args, **(kwargs or {}))


def _reaches_attention(call: Callable[..., Any], problem: Problem) -> bool:
    try:
        with _StopAtAttention():
            call(*problem.inputs)
    except _Attention:
        return True
    return False
