"""Operators whose work does not show in a result: collectives, and those that only write."""

from typing import Any

from torch import Tensor

from harness.engine.internals import arguments_of, group_size, written_arguments
from harness.engine.tensors import tensors_in

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
# These only wait, mark or describe.
_IDLE_NAMESPACES, _IDLE_NAMES = ("aten", "prim", "profiler"), ("wait_tensor", "barrier")
_OF_TORCH = ("prims", "quantized", "mkldnn", "higher_order")
# How often a ring sends each device the share of the tensor that the others have.
_PASSES = {"allreduce": 2, "allgather": 1, "reducescatter": 1, "alltoall": 1}
_WHOLE = ("broadcast", "send", "recv", "reduce", "gather", "scatter")


def written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Returns the arguments that an operator writes to. torch.distributed's do not declare it."""
    if func.namespace == "c10d" and not is_idle(func):
        return tensors_in(args[0])
    given = arguments_of(func, args, kwargs)
    return tensors_in([given.get(name) for name in written_arguments(func)])


def is_idle(func: Any) -> bool:
    """Returns whether an operator that makes no new tensor is known to do no work."""
    return func.namespace in _IDLE_NAMESPACES or func.overloadpacket.__name__ in _IDLE_NAMES


def link_bytes(func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> float | None:
    """Returns what a collective sends from each device. None for any other operator."""
    if func.namespace not in _COLLECTIVES:
        return None
    name, given = func.overloadpacket.__name__.replace("_", ""), arguments_of(func, args, kwargs)
    devices = group_size(given.get("process_group", given.get("group_name")))
    sides = [*map(tensors_in, args), results]
    largest = max(sum(e.numel() * e.itemsize for e in tensors) for tensors in sides)
    for kind, passes in _PASSES.items():
        if name.startswith(kind):
            return passes * largest * (devices - 1) / devices
    return largest * (devices > 1) if name.startswith(_WHOLE) else None


def is_of_a_library(func: Any) -> bool:
    """Returns whether an operator was added to torch, so that another process may not know it."""
    return getattr(func, "namespace", "aten") not in (*_IDLE_NAMESPACES, *_COLLECTIVES, *_OF_TORCH)
