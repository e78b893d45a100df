"""Records the operators of a graph that Dynamo has captured, and which node runs each."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from harness.engine import internals
from harness.engine.graph.recording import record
from harness.engine.graph.steps import Step, Value, View, views_in
from harness.engine.internals import tree_leaves, tree_map

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclass(frozen=True)
class Modes:
    """What the nodes at one place in a graph run under."""

    device: str
    autocast: torch.dtype | None
    has_gradients: bool

    @classmethod
    def current(cls, device: str) -> "Modes":
        is_cast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_cast else None
        return cls(device, dtype, torch.is_grad_enabled())

    def casting(self) -> torch.autocast:
        is_cast = self.autocast is not None
        return torch.autocast(self.device, self.autocast, is_cast, cache_enabled=False)


def example_of(node: Node) -> Any:
    """Returns the node's value as Dynamo saw it: fake tensors, with sizes that may be symbols."""
    return node.meta.get("example_value")


def line_of(node: Node) -> str:
    """Returns FILE:LINE of the innermost code behind a node that is not torch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [
        each for each in frames if not each[0].startswith(str(Path(torch.__file__).parent) + "/")
    ]
    return next((f"{Path(file).name}:{line}" for file, line in reversed(own or frames)), node.name)


def result_of(node: Node, values: dict[Node, Any]) -> Any:
    """Runs a call of a function or a method on the values of the nodes that it reads."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    function: Callable[..., Any] = node.target
    return function(*args, **kwargs)


class Captured:
    """A graph's steps, at the sizes of the call that it was captured in.

    A node is opaque if its steps are not known: it calls a subgraph or a raw kernel, changes a
    mode, or has sizes that depend on data.
    """

    def __init__(self, module: GraphModule, modes: Modes) -> None:
        self._module, self._modes = module, [modes]
        self._values: dict[Node, Any] = {}
        self._running: Node | None = None
        self.nodes: list[Node] = list(module.graph.nodes)
        self.owners: dict[Step, Node] = {}
        self.modes: dict[Node, Modes] = {}
        self.opaque: set[Node] = set()
        with internals.fake_tensors(), torch.no_grad():
            self.graph = record(self._run, (), has_tf32=False, watcher=self._own)
        self.views: dict[Node, list[View]] = {
            node: views_in(value) for node, value in zip(self.nodes, self.graph.answer, strict=True)
        }
        self.steps: dict[Node, list[Step]] = defaultdict(list)
        for step in self.graph.steps:
            self.steps[self.owners[step]].append(step)

    @property
    def weights(self) -> set[Value]:
        nodes = (each for each in self.nodes if isinstance(example_of(each), torch.nn.Parameter))
        return {view.value for node in nodes for view in self.views[node]}

    def _own(self, step: Step, tensors: list[Tensor]) -> None:
        assert self._running
        self.owners[step] = self._running

    def _run(self) -> list[Any]:
        for node in self.nodes:
            self._running, self.modes[node] = node, self._modes[-1]
            self._values[node] = self._value_of(node)
        return list(self._values.values())

    def _value_of(self, node: Node) -> Any:
        example = example_of(node)
        if self._can_run(node):
            # Whatever cannot be followed here is still compiled, as part of no region.
            with contextlib.suppress(Exception), self._modes[-1].casting():
                return result_of(node, self._values)
        self._follow_modes(node)
        self.opaque.add(node)
        return tree_map(_stand_in, example)

    def _can_run(self, node: Node) -> bool:
        if node.op not in ("call_function", "call_method") or internals.calls_subgraph(node.target):
            return False
        examples = [example_of(each) for each in (node, *node.all_input_nodes)]
        return all(map(_is_plain, tree_leaves(examples)))

    def _follow_modes(self, node: Node) -> None:
        name, now = getattr(node.target, "__name__", ""), self._modes[-1]
        args: list[Any] = [*node.args, None, None, None]
        if name == internals.SETS_GRADIENTS:
            self._modes = [replace(each, has_gradients=bool(args[0])) for each in self._modes]
        elif name == internals.ENTERS_AUTOCAST:
            device, dtype, is_cast = args[:3]
            dtype = dtype or now.autocast or torch.get_autocast_dtype(now.device)
            inner = replace(now, autocast=None if is_cast is False else dtype)
            self._modes.append(inner if device == now.device else now)
        elif name == internals.LEAVES_AUTOCAST and len(self._modes) > 1:
            self._modes.pop()


def _is_plain(example: Any) -> bool:
    """Returns whether it is an ordinary tensor or number, with sizes that need no data."""
    if isinstance(example, Tensor):
        is_ordinary = internals.is_fake(example) and example.layout == torch.strided
        return is_ordinary and not example.is_nested and all(map(_is_plain, example.shape))
    return isinstance(example, _NUMBERS) and internals.value_now(example) is not None


def _stand_in(example: Any) -> Any:
    """Returns a new fake tensor of the example's form, or the number that it is in this call."""
    if not _is_plain(example):
        return None
    if not isinstance(example, Tensor):
        return internals.value_now(example)
    shape, strides = (
        [internals.value_now(n) for n in e] for e in (example.shape, example.stride())
    )
    return fake_like(
        example, shape, strides, isinstance(example, torch.nn.Parameter) and example.requires_grad
    )


def fake_like(tensor: Tensor, shape: Any, strides: Any, is_trained: bool) -> Tensor:
    """Makes a tensor to record on. Torch takes a product apart differently for a trained weight."""
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_strided(shape, strides, requires_grad=is_trained, **options)
