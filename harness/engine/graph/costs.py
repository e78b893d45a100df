"""What each step of a graph costs in the best kernel. The graph itself stays as it was recorded."""

import copy
import dataclasses
from dataclasses import dataclass

from harness.engine.graph.steps import Graph, Step, View


@dataclass
class Cost:
    matrix_flops: float
    vector_flops: float
    doubt: str  # why they are an estimate
    needs_data: bool  # real inputs would give a better count


class Costs:
    """Starts from the steps as they are written. Each pattern then corrects its own."""

    def __init__(self, graph: Graph) -> None:
        self.by_step = {
            step: Cost(step.matrix_flops, step.vector_flops, step.doubt, step.needs_data)
            for step in graph.steps
        }
        self._shares: dict[View, float] = {}

    def __getitem__(self, step: Step) -> Cost:
        return self.by_step[step]

    def without(self, steps: list[Step]) -> "Costs":
        """Returns the same costs, but with no FLOPs for these steps."""
        costs = copy.copy(self)
        idle = {e: dataclasses.replace(self[e], matrix_flops=0, vector_flops=0) for e in steps}
        costs.by_step = self.by_step | idle
        return costs

    def share_of(self, operand: View) -> float:
        """Returns the share of an operand's elements that its step has to read."""
        return self._shares.get(operand, operand.share)

    def read_partly(self, operand: View, share: float) -> None:
        self._shares[operand] = share
