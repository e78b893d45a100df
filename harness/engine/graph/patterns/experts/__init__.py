"""A loop that gives each expert its rows, which is one grouped product."""

import math
from collections.abc import Callable
from typing import Any

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.patterns._protocol import Pattern, Random
from harness.engine.graph.patterns.experts.reading import Experts, find_experts
from harness.engine.graph.patterns.experts.writing import write_experts
from harness.engine.graph.patterns.product import plain_product, products_among
from harness.engine.graph.products import factors_of
from harness.engine.graph.steps import Graph, Step, in_order

ORDER = 20


def find(graph: Graph, steps: list[Step]) -> list[Pattern]:
    loops = find_experts(steps)
    is_slow = bool(loops) and graph.waits_for_data
    return [_Loop(each, is_slow) for each in loops]


class _Loop(Pattern):
    is_loop = True

    def __init__(self, loop: Experts, is_slow: bool) -> None:
        self.kind, self.is_slow, self._loop = "experts", is_slow, loop
        first = loop.products[0].index
        within = (step for steps in loop.turns for step in steps if step.index >= first)
        self.steps = in_order([*within, *(step for step in loop.writes if step.index >= first)])

    @property
    def parts(self) -> list[Pattern]:
        return products_among(self.steps)

    def options(self, device: torch.device) -> tuple[str, ...]:
        return ("grouped_mm",)

    def write(self, program: Program, option: str, in_fp32: bool) -> None:
        write_experts(program, self._loop, in_fp32)

    def stand_in(self, random: Random) -> list[Callable[[], Any]]:
        """Returns a batched product for each of a turn's, with the rows shared out evenly."""
        turns = [[f for f in map(factors_of, steps) if f] for steps in self._loop.own if steps]
        return [
            plain_product(
                alike[0], len(alike), math.ceil(sum(f.m for f in alike) / len(alike)), random
            )
            for alike in zip(*turns, strict=True)
        ]
