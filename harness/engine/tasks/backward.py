"""A task's gradient as a task. It takes the inputs and then a gradient for each output."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from harness.engine.internals import tree_map_only
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, data_in, models_in
from harness.system.errors import BadInput


def backward_task(task: Task, name: str) -> Task:
    backward = Backward(task)
    return dataclasses.replace(
        _with_gradients(backward, name, "task.backward"),
        reference=lambda *inputs: backward.after(task.reference, inputs)(),
        work=task.backward_work,
        backward=backward,
    )


def training_task(task: Task, name: str) -> Task:
    """Returns the task of both passes together. It gives the outputs, and then the gradients."""
    backward = Backward(task)
    return dataclasses.replace(
        _with_gradients(backward, name, "task.phase"),
        reference=backward.both_passes(task.reference),
        library=task.library and backward.both_passes(task.library),
        work=None,
        training=backward,
    )


def _with_gradients(backward: "Backward", name: str, key: str) -> Task:
    task = backward.forward
    if task.gradients is not None and not task.gradients:
        raise BadInput(f"{name} has no gradient. Leave out {key}.")
    return dataclasses.replace(
        task,
        make_inputs=backward.make_inputs,
        dtypes=tuple(each for each in task.dtypes if each not in ("fp8", "int8")),
        check=None,
        slices=None,  # a weight's gradient sums over all of them
    )


class Backward:
    def __init__(self, forward: Task) -> None:
        self.forward = forward
        self.count = 0  # of the forward task's inputs

    def make_inputs(self, **arguments: Any) -> Inputs:
        made = self.forward.make_inputs(**arguments)
        inputs = tuple(made) if isinstance(made, tuple | list) else (made,)
        self.count = len(inputs)
        outputs = _differentiable(self.forward.reference(*inputs))
        return (*inputs, *(torch.randn_like(each) for each in outputs))

    def forward_inputs(self, inputs: Inputs) -> Inputs:
        return inputs[: self.count]

    def after(self, forward: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
        """Runs a forward pass. What it returns runs the backward pass, as often as it is called."""
        return self._passes(forward, inputs, again=True)[1]

    def both_passes(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any) -> Any:
            outputs, backward = self._passes(forward, inputs, again=False)
            return *(each.detach() for each in data_in(outputs)), *backward()

        return call

    def _passes(
        self, forward: Callable[..., Any], inputs: Inputs, again: bool
    ) -> tuple[Any, Callable[[], Any]]:
        own, leaves = list(self.forward_inputs(inputs)), list[torch.Tensor]()

        def leaf(tensor: torch.Tensor) -> torch.Tensor:
            if _differentiable(tensor):
                leaves.append(tensor := tensor.detach().requires_grad_())
            return tensor

        for position in self.forward.gradients or range(len(own)):
            own[position] = tree_map_only(torch.Tensor, leaf, own[position])
        leaves += [p for model in models_in(own) for p in model.parameters() if p.requires_grad]
        with torch.enable_grad():
            outputs = _differentiable(answer := forward(*own))
        pairs = zip(outputs, inputs[self.count :], strict=True)
        live = [(output, gradient) for output, gradient in pairs if output.requires_grad]
        if not live:
            raise BadInput("no output has a gradient. Leave out task.backward.")
        heads, gradients = zip(*live, strict=True)
        options: dict[str, Any] = {"retain_graph": again, "materialize_grads": True}
        return answer, functools.partial(torch.autograd.grad, heads, leaves, gradients, **options)


def _differentiable(value: Any) -> list[torch.Tensor]:
    return [each for each in data_in(value) if each.is_floating_point() and each.itemsize > 1]
