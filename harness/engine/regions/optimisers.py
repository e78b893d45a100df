"""Notes how torch's own optimisers are called, and writes such a step as a task.

Each of them hands its tensors to one function, which has a loop, a `foreach` form and often a
`fused` one. The task calls that function, so that the forms can be timed against each other.
"""

import contextlib
import functools
import importlib
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from harness.engine.graph.codegen.text import Code, called
from harness.engine.regions.task_text import Given, task_text
from harness.engine.tasks.task import LIBRARY_FORMS

_FUNCTIONS = ("adadelta", "adagrad", "adam", "adamax", "radam", "rmsprop", "sgd")
_FORMS, _COUNTS, _GRADIENTS = ("foreach", "fused"), "state_steps", ("grads", "d_p_list")
# A larger step is measured on an even share of the weights, since checking takes several copies.
_MOST_BYTES = 2**30
_SQUARES = re.compile(r"sq|sum|inf|acc")
_SIGNED, _POSITIVE = (0.0, 0.01, -0.04, 0.04), (0.01, 0.002, 0.005, 0.02)
_SOURCE = """\
def _step(tensors, foreach, fused):
{imports}
    written = []
{calls}    return written


def reference(*tensors):
    return _step(tensors, {foreach}, {fused})


{name} = {{
{forms}}}


def work(*, dtype, **shape):
    return {work}
"""
_FORM = "    {!r}: lambda *tensors: _step(tensors, {}, {}),\n"

Form = tuple[tuple[int, ...], tuple[torch.dtype, ...]]  # a weight's shape, and each list's dtype


@dataclass(frozen=True, eq=False)
class Update:
    """One call of an optimiser's function, which is for one group of weights."""

    function: str
    lists: tuple[str, ...]  # the arguments that have a tensor for each weight
    weights: Counter[Form]
    options: dict[str, Any]  # all its other arguments


class Updates:
    def __init__(self) -> None:
        self.running: Update | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for name in _FUNCTIONS:
                module = importlib.import_module(f"torch.optim.{name}")
                noted = functools.partial(self._call, name, getattr(module, name))
                patches.enter_context(mock.patch.object(module, name, noted))
            yield

    def _call(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.running = _update(name, inspect.signature(function).bind(*args, **kwargs).arguments)
        try:
            return function(*args, **kwargs)
        finally:
            self.running = None


def _update(name: str, given: dict[str, Any]) -> Update | None:
    """Returns the call, or None if its state is not yet made or is not of its weights' sizes."""
    lists = {k: v for k, v in given.items() if isinstance(v, list) and v and k != _COUNTS}
    options = {key: value for key, value in given.items() if key not in lists}
    if not lists or any(
        type(e) not in (torch.Tensor, torch.nn.Parameter) for v in lists.values() for e in v
    ):
        return None
    weights = Counter[Form]()
    for tensors in zip(*lists.values(), strict=True):
        if any(each.shape != tensors[0].shape or not each.is_floating_point() for each in tensors):
            return None
        weights[tuple(tensors[0].shape), tuple(each.dtype for each in tensors)] += 1
    for key, value in options.items():
        if key == _COUNTS:
            options[key] = []
        elif isinstance(value, torch.Tensor):
            # A gradient scaler's figures are left out, and any rate takes the same time.
            options[key] = {"lr": 0.001, "beta1": 0.9, "beta2": 0.999}.get(key)
    return Update(name, tuple(lists), weights, options)


def optimiser_text(updates: list[Update], flops: float) -> tuple[str, int]:
    """Returns a task file for a step with so many FLOPs, and how many calls of it make the step."""
    whole = sum(_bytes_of(form) * n for each in updates for form, n in each.weights.items())
    shares = math.ceil(whole / _MOST_BYTES)
    inputs, calls, moved = list[Given](), "", 0
    for update in updates:
        weights, ranges = _share_of(update.weights, shares), {}
        for at, name in enumerate(update.lists):
            ranges[name] = Code(f"list(tensors[{len(inputs)}:{len(inputs) + len(weights)}])")
            inputs += [_given(name, shape, dtypes[at]) for shape, dtypes in weights]
            size = sum(math.prod(shape) * dtypes[at].itemsize for shape, dtypes in weights)
            moved += size if name in _GRADIENTS else 2 * size
        calls += _call_text(update, ranges, len(weights)) if weights else ""
    first, functions = updates[0].options, dict.fromkeys(each.function for each in updates)
    forms = [name for name in _FORMS if all(name in each.options for each in updates)]
    source = _SOURCE.format(
        imports="".join(f"    from torch.optim.{name} import {name}\n" for name in functions),
        calls=calls,
        foreach=first.get("foreach"),
        fused=first.get("fused"),
        name=LIBRARY_FORMS,
        forms="".join(_FORM.format(name, name == "foreach", name == "fused") for name in forms),
        work={"vector_flops": round(flops / shares), "bytes": moved},
    )
    summary = "An optimiser's step" + (f", on 1/{shares} of the weights." if shares > 1 else ".")
    return task_text(summary, source, inputs, takes_blank=False), shares


def _bytes_of(form: Form) -> int:
    return math.prod(form[0]) * sum(each.itemsize for each in form[1])


def _share_of(weights: Counter[Form], shares: int) -> list[Form]:
    """Returns one of so many even shares. What does not divide is a tensor with fewer rows."""
    forms: list[Form] = []
    for (shape, dtypes), count in weights.items():
        whole, left = divmod(count, shares)
        forms += [(shape, dtypes)] * whole
        if rows := round(left * math.prod(shape[:1]) / shares):
            forms.append(((rows, *shape[1:]), dtypes))
    return forms


def _given(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Given:
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    spread = _POSITIVE if _SQUARES.search(name) else _SIGNED
    return Given(shape, strides, dtype, called("drawn", [shape, strides, dtype, *spread], {}))


def _call_text(update: Update, lists: dict[str, Code], count: int) -> str:
    options = update.options | {name: Code(name) for name in _FORMS if name in update.options}
    lines = [f"{name} = {text}" for name, text in lists.items()]
    if _COUNTS in options:
        is_beside = "True" if options.get("capturable") else "fused"
        lines.append(f'device = tensors[0].device if {is_beside} else "cpu"')
        options[_COUNTS] = Code(f"list(torch.full([{count}], 100.0, device=device).unbind())")
    lines.append(called(update.function, [], {name: Code(name) for name in lists} | options))
    lines.append(f"written += {' + '.join(name for name in lists if name not in _GRADIENTS)}")
    return "".join(f"    {line}\n" for line in lines)
