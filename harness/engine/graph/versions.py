"""A graph with all that is worked out from it, and the graphs that it can be rewritten as."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.engine.graph.codegen.program import MOST_READS, Program
from harness.engine.graph.costs import Costs
from harness.engine.graph.layouts import unravel
from harness.engine.graph.obstacles import REFUSALS, Mismatch, contained
from harness.engine.graph.operators import PRODUCTS
from harness.engine.graph.patterns import Pattern, find_patterns
from harness.engine.graph.recording import Watcher, record
from harness.engine.graph.steps import Buffer, Graph, Step, View
from harness.engine.internals import tree_structure, tree_unflatten, without_function_modes
from harness.engine.tensors import Inputs, tensors_in
from harness.system.errors import explain

_MOST_SAMPLES, _SAMPLED, _PRIME = 512, 1024, 2_654_435_761


class Version:
    """The reference as it is written, or as a program that the harness wrote from an earlier one.

    Its graph is recorded when it is first asked for. `inputs` gives what to record the next
    version on, and `faults` collects the harness's own.
    """

    def __init__(
        self,
        recording: Callable[[Watcher], Graph],
        inputs: Callable[[], Inputs],
        has_tf32: bool,
        faults: list[str] | None = None,
    ) -> None:
        self._recording, self.inputs = recording, inputs
        self.has_tf32, self.faults = has_tf32, faults
        self._samples: dict[View, torch.Tensor] = {}
        self.program: Program | None = None  # that it is the recording of
        self.changed: tuple[str, ...] = ()  # the lines that are worked out in another way
        self.cancelling: tuple[str, ...] = ()  # the lines at which a square was multiplied out

    @functools.cached_property
    def graph(self) -> Graph:
        return self._recording(self._sample)

    def _sample(self, step: Step, tensors: list[torch.Tensor]) -> None:
        """Keeps a few elements of each operand of a product, to see how many are zeros."""
        if (step.name in PRODUCTS or step.name == "mul") and len(self._samples) < _MOST_SAMPLES:
            for view, tensor in zip(step.operands, tensors, strict=True):
                if tensor.layout == torch.strided and view.elements > 1 and not tensor.is_meta:
                    with without_function_modes(), torch.no_grad():
                        self._samples[view] = _some_of(tensor)

    @functools.cached_property
    def densities(self) -> dict[View, float]:
        """The share of each product's operands that was not zero, if they had values."""
        return {
            view: float(some.count_nonzero()) / len(some) for view, some in self._samples.items()
        }

    @functools.cached_property
    def patterns(self) -> list[Pattern]:
        return find_patterns(self.graph, self.faults)

    @functools.cached_property
    def costs(self) -> Costs:
        costs = Costs(self.graph)
        with contained(self.faults, "counting the patterns"), without_function_modes():
            for pattern in self.patterns:
                pattern.recount(costs)
        return costs

    @property
    def can_change(self) -> bool:
        """Whether its steps can be run again in another form, on any values."""
        graph = self.graph
        reads = sum(not view.constant for view in graph.host_reads)
        return not (
            graph.obstacles or graph.left_in_grad or graph.is_sized_by_data or reads > MOST_READS
        )

    def new_program(self) -> Program:
        """Returns a program that as yet runs its steps as they are."""
        devices = [each.device for each in tensors_in(self.inputs()) if each.device.type != "cpu"]
        program = Program(self.graph, next(iter(devices), self.graph.device), keeps_roundings=True)
        for view in (each for each in self.graph.host_reads if not each.constant):
            program.require_same(view)
        return program

    def called_with_inputs(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Turns a Program's function into one that takes and returns what the reference does."""
        form = tree_structure(self.graph.answer)
        return lambda *inputs: tree_unflatten(run(*tensors_in(inputs)), form)

    def rewritten_as(self, program: Program, cancelling: Sequence[str] = ()) -> "Version":
        """Finishes the program and records it. Raises Mismatch if torch refuses it."""
        program.finish()
        version = self._recording_of(program)
        if unwritten := _unwritten_outputs(self.graph, version.graph):
            program.finish(copied=unwritten)
            version = self._recording_of(program)
        version.program, version.cancelling = program, (*self.cancelling, *cancelling)
        version.changed = (*self.changed, *program.replaced_lines)
        return version

    def _recording_of(self, program: Program) -> "Version":
        def recording(watcher: Watcher) -> Graph:
            inputs = self.inputs()
            call = functools.partial(self.called_with_inputs(program.function()), *inputs)
            with torch.no_grad():
                return record(call, inputs, self.has_tf32, watcher=watcher)

        version = Version(recording, self.inputs, self.has_tf32, self.faults)
        try:
            _ = version.graph
        except REFUSALS as error:
            raise Mismatch(f"torch refused it ({explain(error, 200)})") from error
        return version


def _unwritten_outputs(before: Graph, after: Graph) -> list[View]:
    """Returns the outputs that the first graph writes, and the second gives without writing them.

    Algebra can leave one as a view of an input, as a broadcast, or as another output. A kernel must
    still write it, so its bytes belong in the floor and in the time.
    """
    unwritten = []
    # For each buffer of the second graph, the bytes that stand for each buffer of the first.
    uses: dict[Buffer, dict[Buffer, int]] = defaultdict(dict)
    for old, new in zip(before.outputs, after.outputs, strict=True):
        used = uses[new.buffer] | {old.buffer: new.bytes}
        is_shared = len(used) > 1 and sum(used.values()) > new.buffer.bytes
        if not old.buffer.is_input and (new.buffer.is_input or new.bytes < old.bytes or is_shared):
            unwritten.append(old)
        else:
            uses[new.buffer] = used
    return unwritten


def _some_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns elements from all over a tensor, and draws no random number for that."""
    every = tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
    flat = torch.arange(min(_SAMPLED, every.numel()), device=every.device) * _PRIME % every.numel()
    return every[tuple(unravel(flat, every.shape))]
