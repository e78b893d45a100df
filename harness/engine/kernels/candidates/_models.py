"""Builds KernelBench's `ModelNew` as its problem builds `Model`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from harness.core.spec import Spec
from harness.engine.placing import placed_on
from harness.engine.tasks.task import Task
from harness.engine.tensors import torch_dtype


def built_like(
    kind: type[Module],
    args: dict[str, Any],
    original: Module | None,
    task: Task,
    spec: Spec,
    device: torch.device,
) -> Module:
    # With the same seed, weights that its constructor derives from random ones are right too.
    torch.manual_seed(spec.request.seed)
    with placed_on(device):
        arguments: Any = task.names["get_init_inputs"]() if original is not None else []
        model = kind(*arguments, **args).to(device)
    if original is not None and spec.dtype != "fp32":
        model.to(torch_dtype(spec.dtype))
    return model


def names_for_a_model(task: Task, original: Module | None) -> dict[str, Any]:
    """Returns the problem's names that a submission may use without defining them.

    KernelBench runs a submission among its problem's names, so `ModelNew` may extend `Model`.
    """
    names = task.names if original is not None and "Model" in task.names else {}
    return {name: value for name, value in names.items() if not name.startswith("__")}


def copy_weights(original: Module, model: Module) -> None:
    """Copies the original's weights into the model.

    They are matched by name, then by the name's last part, and then in order. Shapes must agree.
    """
    theirs, ours = dict(original.state_dict()), dict(model.state_dict())
    parts: list[Callable[[str], str]] = [str, lambda name: name.rpartition(".")[2], lambda _: ""]
    for part in parts:
        for name, target in list(ours.items()):
            alike = [key for key in theirs if part(key) == part(name)]
            if source := next((key for key in alike if theirs[key].shape == target.shape), None):
                ours.pop(name).copy_(theirs.pop(source))
