"""The task's vendor or framework call. One that reaches attention is tried with each backend."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.library_calls import matching_call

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
    found, call = (None, problem.task.library) if problem.task.library else matching_call(problem)
    if not _reaches_attention(call, problem):
        return [Implementation("library", call, found=found)]
    return [
        Implementation(f"library.{name}", call, functools.partial(_only, backend), found=found)
        for name, backend in _BACKENDS.items()
    ]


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
