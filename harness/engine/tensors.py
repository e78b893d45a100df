"""Reaches the tensors inside nested inputs and outputs. A module's weights are among them."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from harness.core.dtypes import TORCH_NAMES
from harness.engine.internals import change_weights, dense_parts, storage_id, tree_leaves, tree_map

Inputs = tuple[Any, ...]
OutputForm = tuple[tuple[int, ...], torch.dtype, torch.device]


def torch_dtype(name: str) -> torch.dtype:
    if name == "fp8" and _is_cdna3():
        return torch.float8_e4m3fnuz
    dtype: torch.dtype = getattr(torch, TORCH_NAMES[name])
    return dtype


def _is_cdna3() -> bool:
    """Says whether the card is an MI300, whose matrix cores have an fp8 of their own."""
    has_card = bool(torch.version.hip) and torch.cuda.is_available()
    return has_card and torch.cuda.get_device_properties().gcnArchName.startswith("gfx94")


def dtype_name(dtype: torch.dtype) -> str | None:
    """Returns the harness's name for a dtype, or None for one with no peak, such as an index's."""
    name = str(dtype).removeprefix("torch.")
    names = {torch_name: ours for ours, torch_name in TORCH_NAMES.items()}
    return "fp8" if name.startswith("float8") else names.get(name)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Returns every tensor in the value. Weights come last, as they do in a functional call."""
    leaves = tree_leaves(value)
    weights = [tensor for module in models_in(leaves) for tensor in _held_by(module)]
    return [*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), *weights]


def models_in(value: Any) -> list[torch.nn.Module]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.nn.Module)]


def data_in(value: Any) -> list[torch.Tensor]:
    """Returns the tensors in the value, without any model's weights."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _held_by(module: torch.nn.Module) -> list[torch.Tensor]:
    plain = [e for part in module.modules() for e in vars(part).values() if torch.is_tensor(e)]
    return [*module.parameters(), *module.buffers(), *plain]


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Returns the value with `change` applied to each tensor. A module is copied first."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            return change_weights(copy.deepcopy(leaf), change)
        return change(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return tree_map(changed, value)


def storage_bytes(value: Any) -> int:
    """Returns the bytes of memory behind the tensors. Views of one storage count once."""
    parts = [part for tensor in tensors_in(value) for part in dense_parts(tensor)]
    sizes = {storage_id(part): part.untyped_storage().nbytes() for part in parts}
    return sum(sizes.values())


def storage_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns all of the memory behind the tensor, as a flat tensor of this dtype."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())
