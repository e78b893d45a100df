"""The kinds of kernel that can be put into a region, and the sizes at which each is used."""

import abc
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.core.regions import OWN_FILES
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns._operation import OperationKernel
from harness.engine.graph.rewriting import Choice, rewrite
from harness.engine.kernels.libraries import library_named, library_names
from harness.engine.kernels.offers import families_of
from harness.engine.kernels.recorded import Recorded
from harness.engine.swapping.adapters import Function, adapter, match_in
from harness.engine.swapping.ranked import Ranked
from harness.engine.tensors import data_in
from harness.engine.trials.loading import implementation_for

# Below this share of the size at which a library won, its launch costs more than Inductor's code.
_LEAST_SHARE = 4


class Kernel(abc.ABC):
    """Something faster for one region. `name` is an incumbent's, or that of the user's file."""

    is_named = False  # by the user, so it is used even where it has no backward pass

    def __init__(self, region: Ranked, name: str) -> None:
        self.region, self.name = region, name

    @property
    @abc.abstractmethod
    def has_gradient(self) -> bool: ...

    def serves(self, elements: Any, ranked: Any) -> bool:
        """Returns whether it is used where the region has this size, which may be a symbol."""
        return True

    @abc.abstractmethod
    def replacing(
        self, original: Function, tensors: Sequence[Tensor], are_trained: Sequence[bool]
    ) -> Function:
        """Returns a function like `original` for these sizes. Raises Mismatch if it has none."""


class Own(Kernel):
    """The user's function of the region's inputs. It is tried at every size."""

    is_named = True

    def __init__(self, region: Ranked, name: str, call: Callable[..., Any], device: str) -> None:
        super().__init__(region, name)
        self._call, self._device = call, device

    @functools.cached_property
    def has_gradient(self) -> bool:
        with torch.inference_mode(False), torch.enable_grad():
            made = self.region.inputs_on(self._device)
            given = [each.detach().requires_grad_(each.is_floating_point()) for each in made]
            try:
                heads = [each for each in data_in(self._call(*given)) if each.requires_grad]
                torch.autograd.backward(
                    heads,
                    list(map(torch.ones_like, heads)),
                    inputs=[e for e in given if e.requires_grad],
                )
            except Exception:  # as from `numpy()`, or an operator that has no formula
                return False
        return bool(heads)

    def replacing(
        self, original: Function, tensors: Sequence[Tensor], are_trained: Sequence[bool]
    ) -> Function:
        return adapter(*match_in(self.region, original, tensors, are_trained), self._call)


class Tuned(Kernel):
    """An incumbent that was built for the sizes that were ranked, and for no gradients."""

    has_gradient = False

    def __init__(self, region: Ranked, name: str, call: Callable[..., Any]) -> None:
        super().__init__(region, name)
        self._call = call

    def serves(self, elements: Any, ranked: Any) -> bool:
        return bool(elements == ranked)

    def replacing(
        self, original: Function, tensors: Sequence[Tensor], are_trained: Sequence[bool]
    ) -> Function:
        graph, match = match_in(self.region, original, tensors, are_trained)
        if match.other_sizes:
            raise Mismatch("it was built for other sizes")
        return adapter(graph, match, self._call)


class OfRows(Kernel):
    """A library's kernels for operations on rows, such as norms, which take any number of rows."""

    def __init__(self, region: Ranked, name: str, kernels: dict[str, Any]) -> None:
        super().__init__(region, name)
        self._kernels = kernels

    @property
    def has_gradient(self) -> bool:
        return all(each.has_gradient for each in self._kernels.values())

    def serves(self, elements: Any, ranked: Any) -> bool:
        return bool(elements * _LEAST_SHARE >= ranked)

    def replacing(
        self, original: Function, tensors: Sequence[Tensor], are_trained: Sequence[bool]
    ) -> Function:
        recorded = Recorded(original, lambda: tuple(tensors), has_tf32=False)
        choice = Choice(kernels=self._kernels)
        written = rewrite(recorded.graph, recorded.patterns, choice, tensors[0].device)
        if not written.by_kernel:
            raise Mismatch(next(iter(written.kernel_refusals), "it has no kernel for these sizes"))
        return recorded.called_with_inputs(written.program.function())


def kernel_named(region: Ranked, name: str, folder: Path, device: str) -> Kernel:
    """Builds an incumbent, or loads a file of the package in `folder`."""
    if name in library_names():
        offered, families = library_named(name).kernels, families_of(region.patterns)
        kernels = {family: offered[family] for family in families & offered.keys()}
        if kernels and all(isinstance(each, OperationKernel) for each in kernels.values()):
            return OfRows(region, name, kernels)
    task = folder / "regions" / f"{region.name}.py"
    file = str(folder / name) if name.startswith(OWN_FILES) else None
    built = implementation_for(task, name, file, device)
    if built.is_guess:
        raise Mismatch("it only gave the same answer on random values")

    def call(*inputs: Any) -> Any:
        with built.context():
            return built.call(*inputs)

    return Own(region, name, call, device) if file else Tuned(region, name, call)
