"""Writes some steps, just as they ran, as a function of the tensors that they read."""

from collections.abc import Collection

import torch

from harness.engine.graph.codegen.text import Code, called, listed, spelled, step_text
from harness.engine.graph.obstacles import Cause, Mismatch
from harness.engine.graph.operators import FUSED_ATTENTION
from harness.engine.graph.steps import Buffer, Graph, Step, Value, View
from harness.engine.internals import arguments_of


def draws(step: Step) -> bool:
    """Returns whether it draws random numbers."""
    if step.name == "attention":
        return bool(step.args[4])
    if FUSED_ATTENTION.match(step.name):
        return bool(arguments_of(step.func, step.args, step.kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(step.func, "tags", ())


def is_blank(graph: Graph, value: Value) -> bool:
    """Returns whether it holds nothing, like the seed of attention without dropout."""
    maker = graph.makers.get(value)
    is_seed = maker and FUSED_ATTENTION.match(maker.name) and not value.dtype.is_floating_point
    return not value.elements or bool(is_seed and maker and not draws(maker))


class Variables:
    """The names of a function's tensors. A blank one has none, and is made on the spot."""

    def __init__(self, graph: Graph, on_the_host: Collection[Buffer]) -> None:
        self._graph, self._on_the_host = graph, on_the_host
        self.names: dict[Value, str] = {}
        self.used: list[str] = []  # each time that one is spelled
        self.needs_device = False

    def is_on_the_host(self, value: Value) -> bool:
        """Returns whether it is on the CPU, while the graph runs elsewhere."""
        return value.buffer in self._on_the_host and self._graph.device.type != "cpu"

    def text(self, value: Value) -> str:
        """Returns source for a tensor: a variable, or a view of one."""
        return spelled(self._graph, value, self._name_of)

    def _name_of(self, value: Value) -> str | None:
        if is_blank(self._graph, value):
            device = torch.device("cpu") if self.is_on_the_host(value) else Code("device")
            self.needs_device = True
            return called("torch.empty", [value.shape], {"dtype": value.dtype, "device": device})
        if value in self.names:
            self.used.append(self.names[value])
            return self.names[value]
        maker = self._graph.makers.get(value)
        if maker is None or maker.writes:
            raise Mismatch(Cause.FOREIGN_TENSOR.value)
        return None


def function_text(
    graph: Graph,
    on_the_host: Collection[Buffer],
    steps: list[Step],
    inputs: list[Value],
    outputs: list[Value],
) -> tuple[str, bool]:
    """Returns the source of `reference`, and whether it takes a last argument for its device."""
    variables = Variables(graph, on_the_host)
    names = variables.names
    names |= {value: f"x{at}" for at, value in enumerate(inputs)}
    placed = [names[each] for each in inputs if not variables.is_on_the_host(each)]
    parameters = [*names.values(), *([] if placed else ["blank"])]

    def result(view: View) -> str:
        return names.setdefault(view.value, f"t{len(names) - len(inputs)}")

    lines = [step_text(graph, step, lambda e: variables.text(e.value), result) for step in steps]
    lines.append(f"return {listed(list(map(variables.text, outputs)))}")
    if variables.needs_device or any(e.fill is not None or "device" in e.kwargs for e in steps):
        lines.insert(0, f"device = {next(iter(placed), 'blank')}.device")
    body = "".join(f"    {line}\n" for line in lines)
    return f"def reference({listed(parameters)}):\n{body}", not placed
