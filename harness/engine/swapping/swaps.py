"""Runs a kernel in the place of some nodes, once it has proved right at the sizes of the call."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.engine.checking.reference import widened
from harness.engine.graph.obstacles import Mismatch
from harness.engine.internals import above_autograd
from harness.engine.swapping import checks
from harness.engine.swapping.adapters import Function
from harness.engine.swapping.captured import Modes
from harness.engine.swapping.kernels import Kernel
from harness.engine.swapping.tally import Tally
from harness.system.errors import explain

_ALIGNMENT = 16  # bytes, which Inductor's kernels assume of an operator's results


@dataclass(frozen=True)
class Signature:
    """What is fixed about the nodes' inputs and outputs, whatever their sizes."""

    are_trained: tuple[bool, ...]  # each tensor: whether it is a weight that takes a gradient
    want_gradients: tuple[bool, ...]
    give_gradients: tuple[bool, ...]  # each output
    orders: tuple[tuple[int, ...], ...]  # each output's dimensions, the outermost in memory first


@dataclass
class _AtSize:
    """What is known of a kernel at one size."""

    original: Function
    call: Function | None = None  # None: not built yet
    is_checked: bool = False
    is_used: bool = True
    keeps_results: bool = False  # they lie in its inputs, or in memory that it uses again
    is_gradient_checked: bool = False
    is_gradient_used: bool = True
    overwrites: bool = False  # its backward pass writes to what it is given


@dataclass(frozen=True)
class Taped:
    """A forward pass that autograd has followed."""

    leaves: list[Tensor]
    results: list[Tensor]
    addresses: list[int] = field(default_factory=list)  # of the tensors that it may have saved


class Swap:
    """One kernel for nodes that may stand in many places, as in each layer of a model."""

    def __init__(
        self, kernel: Kernel, tally: Tally, nodes: Function, modes: Modes, signature: Signature
    ) -> None:
        self._kernel, self._tally, self._nodes, self._modes = kernel, tally, nodes, modes
        self.signature = signature
        self._known: dict[object, _AtSize] = {}

    def original(self, sizes: Sequence[Any], *tensors: Tensor) -> list[Tensor]:
        with self._modes.casting():
            return self._nodes(*tensors, *sizes)

    def forward(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        """Returns the nodes' results, each in new memory with the declared layout."""
        known = self._at(tensors, sizes)
        if known.is_used and not known.is_checked and not _is_capturing(tensors):
            with self._giving_way(known, tensors), torch.no_grad():
                self._check(known, tensors)
        elif known.is_used and not known.is_checked:
            return self._laid_out(known.original(*tensors))
        if known.is_used and known.call:
            with self._giving_way(known, tensors):
                results = self._laid_out(known.call(*tensors), known.keeps_results)
                self._tally.calls += 1
                return results
        return self._laid_out(known.original(*tensors))

    def forward_taped(
        self, tensors: list[Tensor], sizes: list[int]
    ) -> tuple[list[Tensor], Taped | None]:
        """Returns the results too, with the kernel's tape if its gradient has proved right."""
        known = self._at(tensors, sizes)
        if known.is_used and known.call and known.is_gradient_checked and known.is_gradient_used:
            with self._giving_way(known, tensors):
                taped = self._taped(known.call, _owned(known, tensors))
                detached = [each.detach() for each in taped.results]
                results = self._laid_out(detached, known.keeps_results or known.overwrites)
                taped.addresses.extend(each.data_ptr() for each in (*tensors, *results))
                self._tally.calls += 1
                return results, None if known.keeps_results else taped
        return self.forward(tensors, sizes), None

    def backward(
        self, tensors: list[Tensor], sizes: list[int], given: list[Tensor], taped: Taped | None
    ) -> list[Tensor]:
        """Returns the gradients of the inputs that want one, from those `given` for the results."""
        known = self._at(tensors, sizes)
        if known.is_used and known.call and known.is_gradient_used:
            given = [each.contiguous() for each in given]  # so one check holds for every place
            try:
                if not known.is_gradient_checked and not _is_capturing(tensors):
                    self._check_gradient(known, tensors, given)
                if known.is_gradient_checked:
                    taped = taped or self._taped(known.call, _owned(known, tensors))
                    gradients = self._gradients(taped, _owned(known, given))
                    self._tally.backward_calls += 1
                    return _apart(gradients, [*tensors, *given])
            except Exception as error:
                known.is_gradient_used = False
                self._tally.give_way(f"in the backward pass {_cause(error, tensors)}")
        gradients = self._gradients(self._taped(known.original, tensors), given)
        return _apart(gradients, [*tensors, *given])

    @property
    def _is_tf32(self) -> bool:
        return self._kernel.region.uses_tf32(self._modes.device)

    def _at(self, tensors: list[Tensor], sizes: list[int]) -> _AtSize:
        form = (*[(each.shape, each.stride()) for each in tensors], *sizes)
        if form not in self._known:
            self._known[form] = _AtSize(functools.partial(self.original, sizes))
        return self._known[form]

    @contextlib.contextmanager
    def _giving_way(self, known: _AtSize, tensors: list[Tensor]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            known.is_used = False
            self._tally.give_way(_cause(error, tensors))

    def _check(self, known: _AtSize, tensors: list[Tensor]) -> None:
        try:
            trained = self.signature.are_trained
            known.call = known.call or self._kernel.replacing(known.original, tensors, trained)
        except Mismatch as why:
            known.is_used = False
            self._tally.left_alone[f"at {_shapes(tensors)}, {why}"] = None
            return
        copies, expected = checks.copies_of(tensors), known.original(*tensors)
        actual = known.call(*copies)
        if not checks.are_same(tensors, copies):
            raise checks.Wrong("it writes to its inputs")
        checks.require_right(
            actual,
            expected,
            lambda: known.original(*widened(tuple(tensors))),
            tensors,
            self._is_tf32,
        )
        known.keeps_results = checks.share_memory(actual, [*copies, *known.call(*copies)])
        known.is_checked = checks.can_tell(expected)

    def _check_gradient(self, known: _AtSize, tensors: list[Tensor], given: list[Tensor]) -> None:
        assert known.call

        def exactly() -> list[Tensor]:
            return self._gradients(self._taped(known.original, widened(tuple(tensors))), given)

        expected = self._gradients(self._taped(known.original, tensors), given)
        copies, passed = checks.copies_of(tensors), checks.copies_of(given)
        taped = self._taped(known.call, copies)
        results = checks.copies_of(taped.results)
        actual = self._gradients(taped, passed)
        checks.require_right(actual, expected, exactly, tensors, self._is_tf32, are_gradients=True)
        before, after = [*tensors, *given, *results], [*copies, *passed, *taped.results]
        known.overwrites = not checks.are_same(before, after)
        known.is_gradient_checked = checks.can_tell(expected)

    def _taped(self, function: Function, tensors: Sequence[Tensor]) -> Taped:
        pairs = zip(tensors, self.signature.want_gradients, strict=True)
        leaves = [each.detach().requires_grad_(wanted) for each, wanted in pairs]
        # A checkpoint around the model counts what is saved, and must not see this.
        unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each)
        with above_autograd(), torch.enable_grad(), unseen:
            return Taped(leaves, function(*leaves))

    def _gradients(self, taped: Taped, given: list[Tensor]) -> list[Tensor]:
        flags = self.signature.give_gradients
        heads = [each for each, gives in zip(taped.results, flags, strict=True) if gives]
        passed = [each.to(head.dtype) for each, head in zip(given, heads, strict=True)]
        leaves = [each for each in taped.leaves if each.requires_grad]
        return list(torch.autograd.grad(heads, leaves, passed, materialize_grads=True))

    def _laid_out(self, results: list[Tensor], must_copy: bool = False) -> list[Tensor]:
        pairs = zip(results, self.signature.orders, strict=True)
        return [
            each
            if not must_copy and each.permute(order).is_contiguous() and _is_aligned(each)
            else torch.empty_permuted(
                each.shape, order, dtype=each.dtype, device=each.device
            ).copy_(each)
            for each, order in pairs
        ]


def _is_aligned(tensor: Tensor) -> bool:
    return not (tensor.storage_offset() or tensor.data_ptr() % _ALIGNMENT)


def _is_capturing(tensors: list[Tensor]) -> bool:
    return any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing()


def _owned(known: _AtSize, tensors: list[Tensor]) -> list[Tensor]:
    """Returns the tensors, or copies for a kernel whose backward pass would write to them."""
    return checks.copies_of(tensors) if known.overwrites else tensors


def _apart(gradients: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    """Returns the gradients in row-major order, each in memory of its own."""
    results: list[Tensor] = []
    for each in gradients:
        is_own = not checks.share_memory([each], [*others, *results])
        is_fit = is_own and each.is_contiguous() and _is_aligned(each)
        results.append(each if is_fit else each.clone(memory_format=torch.contiguous_format))
    return results


def _shapes(tensors: list[Tensor]) -> str:
    return ", ".join(str(list(each.shape)) for each in tensors)


def _cause(error: Exception, tensors: list[Tensor]) -> str:
    why = str(error) if isinstance(error, checks.Wrong) else f"it failed ({explain(error, 200)})"
    return f"at {_shapes(tensors)}, {why}"
