"""What the counter, the rewriter, the libraries and the cutter may ask of any pattern."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.costs import Costs
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.steps import Step

# It gives a tensor of random values, from a name for its role, a dtype and sizes.
Random = Callable[..., torch.Tensor]


class Pattern(Protocol):
    """Some steps that one call can replace. Only `kind` and `steps` have no default."""

    kind: str  # as it is logged
    steps: list[Step]  # in order
    # Running it as it is written can be several times slower than torch's best call.
    is_slow: bool = False
    is_loop: bool = False  # its call takes the loop's bounds on the device
    parts_suffice: bool = False  # a call for each of its parts is nearly as good as one for all
    keeps_eight_bits: bool = False  # its call multiplies eight-bit matrices as they are

    @property
    def family(self) -> str:
        """The name under which it shares a choice of option, and a library lists its kernel."""
        return self.kind

    @property
    def region(self) -> str | None:
        """The kind of region that it is in a model. None leaves its steps to the cutter."""
        return self.family

    @property
    def line(self) -> str:
        """Where the reference has its heaviest step."""
        return max(self.steps, key=lambda step: (step.matrix_flops, step.vector_flops)).line

    @property
    def parts(self) -> list["Pattern"]:
        """The smaller patterns among its steps, which are tried where it has no call."""
        return []

    def recount(self, costs: Costs) -> None:
        """Corrects the costs of its steps, where a kernel needs less than they do."""
        return

    def options(self, device: torch.device) -> tuple[str, ...]:
        """Names the ways to write it in torch, the likeliest to win first.

        A pattern that the compiler fuses well has none.
        """
        return ()

    def write(self, program: Program, option: str, in_fp32: bool) -> None:
        """Writes it in one of its options. With `in_fp32`, no intermediate result is rounded."""
        raise Unserved(f"{self.kind} has no option {option}")

    def write_kernel(self, program: Program, kernel: Any) -> str | None:
        """Writes it as a call of a library's kernel, and returns the call's name if it has one."""
        raise Unserved(f"no kernel takes {self.kind}")

    def write_one_call(self, program: Program) -> str:
        """Writes it as the one call that torch has for it, and returns that call's name."""
        raise Mismatch("it is not one call")

    def stand_in(self, random: Random) -> list[Callable[[], Any]]:
        """Returns plain library calls of the same sizes, which hint at its best time."""
        raise Mismatch(f"a {self.kind} has no stand-in")
