"""The gradient of attention, where the reference calls autograd itself.

Its steps are not read. The forward pass is rewritten, and autograd is called on that.
"""

from collections.abc import Iterator

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.codegen.text import listed
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns._protocol import Pattern
from harness.engine.graph.steps import Gradient, Graph, Step

ORDER = 15  # just after attention, so the products that are not free are attention's


def find(graph: Graph, steps: list[Step]) -> Iterator[Pattern]:
    free = set(steps)
    own = [e for e in steps if e.forward and e.forward.writes and e.forward not in free]
    if len(graph.gradients) == 1 and any(step.matrix_flops for step in own):
        yield _ByAutograd(graph.gradients[0], own)


class _ByAutograd(Pattern):
    is_slow = True

    def __init__(self, gradient: Gradient, steps: list[Step]) -> None:
        self.kind, self.steps, self._gradient = "attention gradient", steps, gradient

    @property
    def region(self) -> None:
        return None

    def options(self, device: torch.device) -> tuple[str, ...]:
        return ("autograd",)

    def write(self, program: Program, option: str, in_fp32: bool) -> None:
        graph, gradient = program.graph, self._gradient
        if not all(each.value in graph.inputs and each.source is None for each in gradient.leaves):
            raise Mismatch("it takes a gradient of something other than its inputs")
        block = program.block(self.steps[-1])
        leaves = [program.spelled(each.value, is_setup=False) for each in gradient.leaves]
        heads = listed([block.tensor(each) for each in gradient.heads])
        given = listed([each and block.tensor(each) for each in gradient.given])
        text = f"torch.autograd.grad([{heads}], [{listed(leaves)}], [{given}], allow_unused=True)"
        name = block.let("gradients", text)
        for at, view in enumerate(gradient.results):
            if view and view.source and view.source.is_backward:
                block.gives(view, block.let("gradient", f"{name}[{at}]"), view.dtype)
        program.differentiated = leaves
