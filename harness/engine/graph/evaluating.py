"""Gives the values of a recorded tensor, by running again the steps that made it."""

from typing import Any

import torch
from torch import Tensor

from harness.engine.graph.steps import Buffer, Graph, Step, View, steps_behind, views_in
from harness.engine.internals import tree_map_only
from harness.engine.tensors import tensors_in

# Of what is built on the CPU for a graph that was recorded without values.
_MOST_ELEMENTS = 2**26


class Unknown(Exception):
    """The values depend on meta tensors, or would take too much memory."""


def evaluate(graph: Graph, view: View) -> Tensor:
    steps, is_meta = steps_behind([view]), graph.device.type == "meta"
    device = torch.device("cpu") if is_meta else graph.device
    written = {each.buffer for step in steps for each in step.writes}
    storages: dict[Buffer, torch.UntypedStorage] = {}

    def tensor_of(wanted: View) -> Tensor:
        if wanted.buffer not in storages:
            given = graph.tensors[graph.bases[wanted.buffer][0]]
            if given.is_meta or not (wanted.constant or wanted.is_final):
                raise Unknown
            storage = given.untyped_storage()
            storages[wanted.buffer] = storage.clone() if wanted.buffer in written else storage
        storage, value = storages[wanted.buffer], wanted.value
        empty = torch.empty(0, dtype=value.dtype, device=storage.device)
        return empty.set_(storage, value.offset, value.shape, value.strides)

    def keep(recorded: View, made: Tensor) -> None:
        if recorded.buffer not in storages:
            storages[recorded.buffer] = torch.UntypedStorage(
                recorded.buffer.bytes, device=made.device
            )
        tensor_of(recorded).copy_(made)

    for step in steps:
        if step.func is None or (is_meta and any(e.elements > _MOST_ELEMENTS for e in step.writes)):
            raise Unknown
        made = _run(step, device, *tree_map_only(View, tensor_of, (step.args, step.kwargs)))
        for recorded, tensor in zip(views_in(step.result), tensors_in(made), strict=True):
            keep(recorded, tensor)
    return tensor_of(view)


def _run(step: Step, device: torch.device, args: Any, kwargs: Any) -> Any:
    if step.fill is not None:
        return torch.full((), step.fill, dtype=step.result.dtype, device=device)
    if str(kwargs.get("device")) == "meta":
        kwargs["device"] = device
    return step.func(*args, **kwargs)
