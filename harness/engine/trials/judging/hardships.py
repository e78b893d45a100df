"""Values that a task does not make and that real use brings, such as a row of zeros."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.tensors import Inputs, data_in

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Powers of two, so that scaling rounds nothing. exp overflows in fp32 from 89 on.
_LARGE, _TINY = 128, 8192

Change = Callable[[Inputs], None]
Initial = tuple[int, float]  # a tensor's number of elements, and the 0 or 1 that fills it


@dataclass(frozen=True)
class Hardship:
    name: str  # completes "It fails with"
    change: Change  # of new inputs, in place


def hardships_for(inputs: Inputs) -> Iterator[Hardship]:
    """Yields changes to the first input and to the largest, each with the others of its shape.

    Probabilities, whose rows add up to one, are left as they are.
    """
    free = {at: each for at, each in enumerate(data_in(inputs)) if _may_vary(each)}
    initial = [at for at, each in free.items() if initial_of(each)]
    shapes = {at: each.shape for at, each in free.items() if at not in initial}
    chosen = [*list(shapes.values())[:1], max(shapes.values(), key=math.prod, default=None)]
    for shape in dict.fromkeys(filter(None, chosen)):
        group = [at for at in shapes if shapes[at] == shape]
        for name, change in _CHANGES.items():
            yield Hardship(name.format(_named(group)), functools.partial(_apply, change, group))
    if initial:
        name = f"{_named(initial)} not all ones or zeros"
        yield Hardship(name, functools.partial(_apply, _train, initial))


def nudge(inputs: Inputs, is_tf32: bool) -> None:
    """Changes each value by about one rounding error."""
    for tensor in filter(_is_plain, data_in(inputs)):
        step = torch.finfo(torch.float16 if is_tf32 else tensor.dtype).eps
        tensor.addcmul_(tensor, torch.empty_like(tensor).uniform_(-1, 1), value=2 * step)


def initial_of(tensor: torch.Tensor) -> Initial | None:
    """Describes a tensor that holds only ones or only zeros, as an untrained weight does."""
    if not _is_plain(tensor):
        return None
    low, high = map(float, tensor.aminmax())
    return (tensor.numel(), low) if low == high and low in (0, 1) else None


def weights_of(models: Collection[torch.nn.Module]) -> list[torch.Tensor]:
    return [each for model in models for each in (*model.parameters(), *model.buffers())]


def train_weights(models: Collection[torch.nn.Module], kinds: Collection[Initial]) -> None:
    """Moves the weights of these kinds off their initial values.

    A weight's new values follow from its kind alone, so a kernel's own copy needs no matching.
    """
    with torch.inference_mode():
        for weight in weights_of(models):
            if initial_of(weight) in kinds:
                _train(weight)


def _train(tensor: torch.Tensor) -> None:
    generator = torch.Generator().manual_seed(int(tensor.max()))
    steps = torch.rand(tensor.numel(), generator=generator, device="cpu") - 0.5
    tensor.add_(steps.view(tensor.shape).to(tensor))


def _offset(tensor: torch.Tensor) -> None:
    """Moves all values away from zero, on the side that keeps the sign of those that have one."""
    piece = tensor.flatten()[: 2**20].float().nan_to_num(0, 0, 0)
    size = _LARGE * float(piece.square().mean().sqrt())
    tensor.add_(size if piece.max() > 0 else -size)


def _first_row(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[(0,) * (tensor.dim() - 1)]


def _level(tensor: torch.Tensor) -> None:
    row = _first_row(tensor)
    row.fill_(float(row[0]))


_CHANGES: dict[str, Callable[[torch.Tensor], Any]] = {
    f"{{}} times {_LARGE}": lambda tensor: tensor.mul_(_LARGE),
    f"{{}} divided by {_TINY:,}": lambda tensor: tensor.div_(_TINY),
    f"{{}} offset by {_LARGE} times the usual size": _offset,
    "a row of zeros in {}": lambda tensor: _first_row(tensor).zero_(),
    "a row of equal values in {}": _level,
}


def _apply(change: Callable[[torch.Tensor], Any], group: list[int], inputs: Inputs) -> None:
    tensors = data_in(inputs)
    for tensor in {id(tensors[at]): tensors[at] for at in group}.values():
        change(tensor.detach())


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and 0 not in tensor.stride()
    return tensor.dtype in _FLOATS and is_dense and tensor.numel() > 0


def _may_vary(tensor: torch.Tensor) -> bool:
    if not (_is_plain(tensor) and tensor.dim()):
        return False
    row = _first_row(tensor).float()
    return not (row.min() >= 0 and math.isclose(float(row.sum()), 1, rel_tol=0.01))


def _named(group: list[int]) -> str:
    *others, last = map(str, group)
    return f"inputs {', '.join(others)} and {last}" if others else f"input {last}"
