"""Writes the function that runs a kernel in the place of some nodes, at one size.

A node may do more than the region's steps: a linear layer also reshapes, and casts under autocast.
The adapter does all that as it was recorded, around one call of the kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.engine import internals
from harness.engine.graph.codegen.function import Variables
from harness.engine.graph.codegen.text import listed, step_text
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.recording import record
from harness.engine.graph.steps import Graph, Step, Value, View, steps_behind
from harness.engine.swapping.captured import fake_like
from harness.engine.swapping.matching import Match, Search
from harness.engine.swapping.ranked import Ranked
from harness.engine.tensors import data_in

Function = Callable[..., list[Tensor]]


def match_in(
    region: Ranked, original: Function, tensors: Sequence[Tensor], are_trained: Sequence[bool]
) -> tuple[Graph, Match]:
    """Records the nodes at these tensors' sizes, and finds the region in them."""
    with internals.above_autograd(), internals.fake_tensors(), torch.no_grad():
        pairs = zip(tensors, are_trained, strict=True)
        fakes = [fake_like(each, each.shape, each.stride(), trained) for each, trained in pairs]
        graph = record(lambda: original(*fakes), tuple(fakes), has_tf32=False)
    search = Search(region, graph)
    match = min(search.matches(), key=lambda each: each.other_sizes, default=None)
    if match is None:
        raise Mismatch(search.nearest.why if search.nearest else "torch runs other operators")
    return graph, match


def adapter_text(
    graph: Graph, match: Match, steps: list[Step], inputs: list[Value], outputs: list[Value]
) -> str:
    """Returns the source of `adapter`, which stands for these steps and calls `kernel`.

    Raises Mismatch if anything needs a tensor that the kernel does not give.
    """
    variables, matched = Variables(graph, ()), set(match.steps.values())
    names = variables.names
    names |= {value: f"x{at}" for at, value in enumerate(inputs)}

    def line(step: Step) -> str:
        def result(view: View) -> str:
            return names.setdefault(view.value, f"t{len(names)}")

        return step_text(graph, step, lambda view: variables.text(view.value), result)

    def argument(value: Value) -> str:
        if value in match.inputs:
            return variables.text(match.inputs[value].value)
        return "torch.empty(0, device=device)"  # it only names the device

    others = [step for step in steps if step not in matched]
    before = set(steps_behind(match.inputs.values())) if others else set()
    lines = [line(step) for step in others if step in before]
    arguments = ", ".join(map(argument, match.region.graph.inputs))
    results = [f"y{at}" for at in range(len(match.region.graph.outputs))]
    lines.append(f"{listed(results)}, = data_in(kernel({arguments}))")
    for view, name in zip(match.region.graph.outputs, results, strict=True):
        if value := match.values.get(view.value):
            names[value] = name
            # A kernel that is given rows cannot know how other sizes split into batch and length.
            lines += [f"{name} = {name}.reshape({list(value.shape)})"] if match.other_sizes else []
    try:
        lines += [line(step) for step in others if step not in before]
        lines.append(f"return [{listed([variables.text(each) for each in outputs])}]")
    except Mismatch as why:
        raise Mismatch("the model reads a tensor in it that the kernel does not give") from why
    parameters = ", ".join(f"x{at}" for at in range(len(inputs)))
    return f"def adapter({parameters}):\n" + "".join(f"    {each}\n" for each in lines)


def adapter(graph: Graph, match: Match, kernel: Callable[..., Any]) -> Function:
    """Returns a function with the graph's inputs and outputs, with the kernel in it."""
    outputs = [view.value for view in graph.outputs]
    text = adapter_text(graph, match, graph.steps, graph.inputs, outputs)
    names: dict[str, Any] = {"torch": torch, "aten": torch.ops.aten, "F": torch.nn.functional}
    names |= {"device": graph.device, "kernel": kernel, "data_in": data_in}
    exec(compile(text, f"<adapter of {match.region.name}>", "exec"), names)
    function: Function = names["adapter"]
    return function
