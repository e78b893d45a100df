"""Makes a model's own kernels visible: its `torch.library` operators and its Triton launches."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from harness.engine.graph.effects import is_of_a_library
from harness.engine.graph.steps import Step, View
from harness.engine.internals import tree_map_only
from harness.engine.tensors import data_in

# A launch passes through this operator, so that the recorder sees it. Which of its tensors a kernel
# writes to is not known, so each counts as written.
_LIBRARY = torch.library.Library("harness_triton", "DEF")
_LIBRARY.define("launch(Tensor(a!)[] tensors, int number) -> ()")
_LAUNCHES: dict[int, "_Launch"] = {}  # those that are under way


@dataclass(frozen=True, eq=False)
class OwnKernel:
    """One kernel at one shape."""

    name: str
    call: Callable[[], Any]  # on the tensors of its first call
    is_launch: bool


@dataclass
class _Launch:
    name: str
    numbers: str  # its arguments other than tensors
    call: Callable[[], Any]
    result: Any = None


def _run(tensors: list[torch.Tensor], number: int) -> None:
    if not any(each.is_meta for each in tensors):
        _LAUNCHES[number].result = _LAUNCHES[number].call()


_LIBRARY.impl("launch", _run, "CompositeExplicitAutograd")


class OwnKernels:
    """The own kernel that each step ran, if it ran one."""

    def __init__(self) -> None:
        self.by_step: dict[Step, OwnKernel] = {}
        self._alike: dict[str, OwnKernel] = {}

    def note(self, step: Step, tensors: list[torch.Tensor]) -> None:
        """Looks at a step before it runs."""
        if not is_of_a_library(step.func):
            return
        if step.func.namespace == _LIBRARY.ns:
            launch = _LAUNCHES[step.args[1]]
            kernel, form = OwnKernel(launch.name, launch.call, True), launch.numbers
        else:
            given = iter(tensors)
            args, kwargs = tree_map_only(View, lambda _: next(given), (step.args, step.kwargs))
            form = repr(tree_map_only(View, lambda _: None, (step.func, step.args, step.kwargs)))
            kernel = OwnKernel(step.name, functools.partial(step.func, *args, **kwargs), False)
        layouts = [(each.shape, each.value.strides, each.dtype) for each in step.operands]
        self.by_step[step] = self._alike.setdefault(f"{kernel.name} {form} {layouts}", kernel)


@contextlib.contextmanager
def launching_as_operators() -> Iterator[None]:
    """Sends each `kernel[grid](...)` of Triton's through an operator."""
    try:
        from triton.runtime.jit import KernelInterface
    except ImportError:
        yield
        return
    plain = KernelInterface.__getitem__
    if plain.__module__ == __name__:  # they are sent already
        yield
        return

    def with_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
        return functools.partial(_launch, _name_of(kernel), plain(kernel, grid))

    with mock.patch.object(KernelInterface, "__getitem__", with_grid):
        yield


def _name_of(kernel: Any) -> str:
    while not hasattr(kernel, "__name__"):  # a tuner around the function
        kernel = kernel.fn
    return str(kernel.__name__)


def _launch(name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    # A descriptor holds its tensor as `base`.
    tensors = data_in([getattr(each, "base", each) for each in given])
    if not tensors:
        return run(*args, **kwargs)
    numbers = repr([each for each in given if isinstance(each, int | float | str)])
    launch = _Launch(name, numbers, functools.partial(run, *args, **kwargs))
    _LAUNCHES[id(launch)] = launch
    try:
        with torch.no_grad():
            torch.ops.harness_triton.launch(tensors, id(launch))
    finally:
        del _LAUNCHES[id(launch)]
    return launch.result
