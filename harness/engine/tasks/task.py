"""A loaded task at one of its listed shapes, whatever file it came from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from harness.core.dtypes import TORCH_NAMES
from harness.engine.placing import placed_on
from harness.engine.tensors import Inputs, torch_dtype

if TYPE_CHECKING:
    from harness.engine.tasks.backward import Backward

# Among the names of a file that the harness wrote: a dict of library calls, each an incumbent.
LIBRARY_FORMS = "_LIBRARY_FORMS"


@dataclass(frozen=True)
class OneNumber:
    """Work that is declared as a single figure, as a grader's is."""

    of: Callable[[dict[str, Any]], Any]  # from a shape
    unit: str | None  # "flops", "bytes" or "link_bytes". None leaves it to the count


@dataclass(frozen=True)
class Task:
    shape: dict[str, Any]
    make_inputs: Callable[..., Any]
    reference: Callable[..., Any]
    work: Callable[..., Any] | OneNumber | None = None  # None: counted
    cpu_shape: dict[str, Any] = field(default_factory=dict)
    dtype: str | None = "bf16"  # None: fixed by the file, and read off the inputs
    dtypes: tuple[str, ...] = tuple(TORCH_NAMES)
    library: Callable[..., Any] | None = None
    check: Callable[..., Any] | None = None
    slices: Callable[..., Iterable[tuple[Any, Inputs]]] | None = None
    gradients: tuple[int, ...] | None = None  # positions of inputs. None: all that can have one
    backward_work: Callable[..., Any] | None = None
    backward: "Backward | None" = None  # in a task that is another's gradient
    training: "Backward | None" = None  # in one that is another's two passes together
    summary: str = ""
    lacks_work: str = ""  # says so, if its format usually declares work and this file does not
    names: dict[str, Any] = field(default_factory=dict)  # the file's own, for `task.library`
    kernels_import_from: str | None = None  # a folder, where the format lets them use its modules
    tests: tuple[dict[str, Any], ...] = ()  # shapes at which a kernel is checked, and not timed
    ranking_by: str | None = None  # how a contest scores its shapes' times: last, mean or geom

    @property
    def passes(self) -> "Backward | None":
        """The forward task and its gradient, if this one has gradients among its outputs."""
        return self.backward or self.training

    def inputs(self, shape: dict[str, Any], dtype: str, device: torch.device, seed: int) -> Inputs:
        if device.type == "meta":
            torch.default_generator.manual_seed(seed)  # seeding every kind of device is slow
        else:
            torch.manual_seed(seed)
        with placed_on(device), _ZerosForEmpty():
            made = self.make_inputs(**shape, dtype=torch_dtype(dtype), device=device)
        return tuple(made) if isinstance(made, tuple | list) else (made,)


class _ZerosForEmpty(TorchFunctionMode):
    """Fills the tensors of `torch.empty` and its relatives with zeros.

    Memory just freed may hold the reference's answer, for a kernel to leave there.
    """

    _EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if func in self._EMPTY and made.layout == torch.strided and not made.is_meta:
            made.untyped_storage().fill_(0)
        return made
