"""Python source for arguments, and for views of a tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness.engine.graph.layouts import Layout, Stretch
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Graph, Step, Value, View, views_in
from harness.engine.graph.whole_calls import WHOLE_CALLS
from harness.engine.internals import is_mutating

_DEFAULTS = {"layout": torch.strided, "pin_memory": False}
_PLAIN = (type(None), int, float, complex, str, torch.dtype, torch.layout, torch.memory_format)


class Code(str):
    """Source that is put in as it stands."""


def literal(value: Any, tensor: Callable[[View], str] = str) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, View):
        return tensor(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(literal(each, tensor) for each in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return '"cpu"' if value.type == "cpu" else "device"
    if not isinstance(value, _PLAIN):
        raise Mismatch(f"an operator takes a {type(value).__name__}")
    return repr(value)


def called(function: str, args: Any, kwargs: Any, tensor: Callable[[View], str] = str) -> str:
    given = [literal(each, tensor) for each in args]
    given += [
        f"{name}={literal(value, tensor)}"
        for name, value in kwargs.items()
        if name not in _DEFAULTS or value != _DEFAULTS[name]
    ]
    return f"{function}({', '.join(given)})"


def operator_of(step: Step, in_place: bool = True) -> str:
    if step.func is None:
        raise Mismatch("the reference calls flex_attention itself")
    if step.name == "attention":
        return "F.scaled_dot_product_attention"
    if step.name == "recurrent":
        return f"torch.{step.func.__name__}"
    # The strides may no longer be those that were recorded.
    if step.name in ("view", "_unsafe_view") and not isinstance(step.args[1], torch.dtype):
        return "aten.reshape"
    namespace, name, overload = str(step.func).split(".")
    if not in_place:
        name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    path = f"aten.{name}" if namespace == "aten" else f"torch.ops.{namespace}.{name}"
    return path if overload == "default" else f"{path}.{overload}"


def spelled(graph: Graph, value: Value, name_of: Callable[[Value], str | None]) -> str:
    """Returns source for a tensor: its name, or else a view of what it was made from."""
    if name := name_of(value):
        return name
    maker = graph.makers[value]
    operator = operator_of(maker, in_place=False)
    text = called(operator, maker.args, maker.kwargs, lambda e: spelled(graph, e.value, name_of))
    if isinstance(maker.result, View):
        return text
    return f"{text}[{[each.value for each in maker.result].index(value)}]"


def step_text(
    graph: Graph, step: Step, tensor: Callable[[View], str], result: Callable[[View], str]
) -> str:
    """Returns a step as one line. `tensor` spells its operands, and `result` names what it makes.

    The graph's own device is written as the variable `device`.
    """
    if step.fill is not None and not step.args:
        value = step.result.value
        options = {"dtype": value.dtype, "device": Code("device")}
        made = called("torch.full", [[value.distinct], step.fill], options)
        text = called(f"{made}.as_strided", [value.shape, value.strides], {})
    else:
        is_own = getattr(step.kwargs.get("device"), "type", None) == graph.device.type
        options = step.kwargs | ({"device": Code("device")} if is_own else {})
        text = called(operator_of(step), step.args, options, tensor)
    if step.name not in WHOLE_CALLS and is_mutating(step.func):
        return text
    results = [step.result] if isinstance(step.result, View) else step.result
    names = [result(each) if views_in(each) else "_" for each in results]
    return f"{listed(names)}{',' if results is step.result else ''} = {text}"


def listed(numbers: Sequence[object]) -> str:
    return ", ".join(map(str, numbers)) or "()"


def permuted(text: str, order: Sequence[int]) -> str:
    return text if list(order) == sorted(order) else f"{text}.permute({listed(order)})"


def cloned(text: str) -> str:
    return f"{text}.clone(memory_format=torch.contiguous_format)"


def in_row_major(text: str, shape: Sequence[int]) -> str:
    """Returns source for a copy with those strides. Inductor would drop a mere `contiguous()`."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return called(f"{cloned(text)}.as_strided", [shape, strides], {})


@dataclass(frozen=True)
class Located:
    """`factor` times the elements of a tensor that the layout picks, counted in row-major order."""

    text: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    factor: float = 1

    def along(self, layout: Layout) -> "Located":
        return replace(self, layout=layout)

    def only(self, *axes: int) -> "Located":
        return self.along(self.layout.only(*axes))

    def unbroadcast(self) -> "Located":
        """Returns it with a size of 1 along each axis that it does not depend on."""
        axes = (runs if self.layout.varies(at) else () for at, runs in enumerate(self.layout.axes))
        return self.along(Layout(self.layout.offset, tuple(axes)))

    def tensor(self, dtype: torch.dtype | None = None) -> str:
        """Returns source with a dimension for each axis, as a view if it can, less the factor."""
        layout = Layout(self.layout.offset, tuple(map(_merged, self.layout.axes)))
        runs = [run for axis in layout.axes for run in axis]
        moving = sorted((run for run in runs if run[1]), key=lambda run: -run[1])
        nested = layout.nested_in(math.prod(self.shape))
        if nested is None:
            raise Mismatch(f"{self.text}, of the sizes {list(self.shape)}, is laid out irregularly")
        text, shape = self.text, list(self.shape)

        def reshape(sizes: list[int]) -> None:
            nonlocal text, shape
            if sizes != shape:
                text, shape = f"{text}.reshape({listed(sizes)})", sizes

        *outer, (within, start, _) = nested
        cuts = [
            ":" if size == whole else f"{first}:{first + size}"
            for (size, _), (whole, first, _) in zip(moving, outer, strict=True)
        ]
        cuts += [str(start)] if within > 1 else []
        order = [moving.index(run) for run in runs if run[1]]
        if set(cuts) - {":"} or order != sorted(order):
            reshape([whole for whole, _, _ in nested][: len(cuts)])
            text += f"[{listed(cuts)}]" if set(cuts) - {":"} else ""
            text, shape = permuted(text, order), [size for size, stride in runs if stride]
        if dtype not in (None, self.dtype):
            text += f".to({dtype})"
        if len(moving) < len(runs):
            reshape([size if stride else 1 for size, stride in runs])
            shape = [size for size, _ in runs]
            text += f".expand({listed(shape)})"
        reshape(layout.sizes)
        return text


def _merged(axis: tuple[Stretch, ...]) -> tuple[Stretch, ...]:
    runs: list[Stretch] = []
    for size, stride in (run for run in axis if run[0] > 1):
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    return tuple(runs)
