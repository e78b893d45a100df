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

from harness.engine.graph.rewriting.one_call import one_call
from harness.engine.kernels.guessing.matching import clues_of, first_match, possible_attentions
from harness.engine.kernels.guessing.operations import possible_operations
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.recorded import Left

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# How torch says that the chosen backend does not take these inputs.
_REFUSALS = ("No available kernel", "No viable backend")


def implementations(problem: Problem) -> list[Implementation]:
    if problem.built_in and not problem.task.library:
        raise NotApplicable("the task has no library call")
    named = problem.task.library
    found = Implementation("library", named) if named else _matching_call(problem)
    found = dataclasses.replace(found, left=Left())
    if not _reaches_attention(found.call, problem):
        return [found]
    return [
        dataclasses.replace(
            found, name=f"library.{name}", context=functools.partial(_only, backend)
        )
        for name, backend in _BACKENDS.items()
    ]


def _matching_call(problem: Problem) -> Implementation:
    recorded = problem.recorded
    with contextlib.suppress(Exception):  # whatever the cause, its graph shows no one call
        name, program = one_call(recorded.graph, recorded.patterns, problem.device)
        call = recorded.called_with_inputs(program.function())
        if problem.accepts(call(*problem.inputs)):
            return Implementation("library", call, found=name)
    inputs, forms = problem.inputs, problem.forms()
    others = possible_operations(clues_of(recorded.graph, inputs, forms))
    tried = [*possible_attentions(inputs), *(each for each in others if each.is_one_call)]
    if match := first_match(tried, inputs, forms, problem.accepts):
        operation = match.operation
        return Implementation("library", match.calling(operation.plain), found=operation.name)
    raise NotApplicable("the task names no library call, and none that was tried matches it")


@contextlib.contextmanager
def _only(backend: SDPBackend) -> Iterator[None]:
    with sdpa_kernel(backend), warnings.catch_warnings():
        # Torch warns once for each backend that is switched off.
        warnings.simplefilter("ignore", UserWarning)
        try:
            yield
        except RuntimeError as error:
            if any(refusal in str(error) for refusal in _REFUSALS):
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
