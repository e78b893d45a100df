"""Works out the values of masks that a reference builds from constants. Meta tensors have none."""

from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.internals import tree_leaves, tree_map_only, without_function_modes

_LARGEST_ELEMENTS = 2**26
# A score at or below this has no weight after a softmax.
_HIDDEN = -1e4
_KEEP_VALUES = ("_to_copy", "view", "unsqueeze", "expand", "clone", "alias", "detach")


@dataclass(frozen=True)
class Constant:
    """A tensor that depends on no input, as the call that makes it."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: torch.Size

    @property
    def name(self) -> str:
        return str(self.func.overloadpacket.__name__).rstrip("_")

    @property
    def affordable(self) -> bool:
        parts = [each for each in tree_leaves(self.args) if isinstance(each, Constant)]
        return self.shape.numel() <= _LARGEST_ELEMENTS and all(each.affordable for each in parts)

    def value(self) -> torch.Tensor:
        args, kwargs = tree_map_only(Constant, Constant.value, (self.args, self.kwargs))
        placed = {"device": torch.device("cpu")} if "device" in kwargs else {}
        # Out of reach of the mode that sends everything to the meta device.
        with without_function_modes():
            result: torch.Tensor = self.func(*args, **kwargs | placed)
        return result


def true_share(mask: Constant) -> float | None:
    """Triangles are worked out exactly at any size. Anything else is built, if it is small."""
    first = mask.args[0] if mask.args else None
    if isinstance(first, Constant):
        if mask.name in ("triu", "tril") and true_share(first) == 1:
            rows, cols = mask.shape[-2:]
            diagonal = mask.args[1] if mask.args[1:] else mask.kwargs.get("diagonal", 0)
            lower = triangle(rows, cols, diagonal - (mask.name == "triu")) / (rows * cols)
            return lower if mask.name == "tril" else 1 - lower
        negates = mask.name in ("logical_not", "bitwise_not") or (mask.name, *mask.args[1:]) == (
            "eq",
            0,
        )
        if (negates or mask.name in _KEEP_VALUES) and (share := true_share(first)) is not None:
            return 1 - share if negates else share
    if mask.name == "ones":
        return 1
    return _share(mask.value() != 0) if mask.affordable else None


def triangle(rows: int, cols: int, diagonal: int) -> int:
    """The elements on and below a diagonal."""

    def corner(side: int) -> int:
        return max(0, side) * (max(0, side) + 1) // 2

    # The whole triangle, less what lies above the first row and beyond the last column.
    above, beyond = corner(diagonal), corner(rows + diagonal - cols)
    return corner(rows + diagonal) - above - beyond + corner(diagonal - cols)


def hidden_share(name: str, args: tuple[Any, ...]) -> float | None:
    """Of the scores that masked_fill, where or add hides. `args` hold Constants where they can."""
    if name == "add":
        masks = [each for each in args if isinstance(each, Constant)]
        return _hidden_in(masks[0]) if masks else 0
    mask, *fills = args[1:] if name == "masked_fill" else args
    hiding = [_hidden_in(each) == 1 for each in fills]
    if not any(hiding):
        return 0
    share = true_share(mask) if isinstance(mask, Constant) else None
    return share if share is None or hiding[0] else 1 - share


def _hidden_in(value: Any) -> float | None:
    if isinstance(value, Constant):
        return _share(value.value() <= _HIDDEN) if value.affordable else None
    return float(isinstance(value, int | float) and value <= _HIDDEN)


def _share(flags: torch.Tensor) -> float:
    return int(flags.count_nonzero()) / flags.numel()
