"""A region of a ranking, read from its task file as a graph to look for."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.graph.patterns import Pattern, find_patterns
from harness.engine.graph.recording import record
from harness.engine.graph.steps import Graph, Step, Value
from harness.engine.tensors import Inputs
from harness.engine.tf32 import convolution_uses_tf32, matmul_uses_tf32


@dataclass(frozen=True, eq=False)
class Ranked:
    name: str
    text: str  # of its task file

    @functools.cached_property
    def _names(self) -> dict[str, Any]:
        names: dict[str, Any] = {"__name__": self.name}
        exec(compile(self.text, f"{self.name}.py", "exec"), names)
        return names

    def inputs_on(self, device: str) -> Inputs:
        """Makes up inputs of the sizes that were ranked."""
        return tuple(
            self._names["make_inputs"](
                dtype=None, device=torch.device(device), **self._names["SHAPE"]
            )
        )

    @functools.cached_property
    def graph(self) -> Graph:
        """Its reference's steps, at the sizes that were ranked."""
        inputs = self.inputs_on("meta")
        with torch.no_grad():
            return record(lambda: self._names["reference"](*inputs), inputs, has_tf32=False)

    @functools.cached_property
    def patterns(self) -> list[Pattern]:
        return find_patterns(self.graph, [])

    @functools.cached_property
    def sinks(self) -> list[Step]:
        """The steps whose results no other step takes."""
        taken = {view.source for step in self.graph.steps for view in step.operands}
        return [step for step in self.graph.steps if step not in taken]

    @functools.cached_property
    def filled(self) -> dict[Step, Value]:
        """What each fill stands for. A region's file makes it flat, and then lays it out."""
        views = (
            (maker.args[0].source, value)
            for value, maker in self.graph.makers.items()
            if maker.name == "as_strided"
        )
        return {
            step: value for step, value in views if step and step.fill is not None and not step.args
        }

    @property
    def takes_a_mask(self) -> bool:
        """Whether two places with equal sizes may still differ in kind, by a mask or by indices."""
        is_attention = any(each.family == "attention" for each in self.patterns)
        return is_attention or not all(each.dtype.is_floating_point for each in self.graph.inputs)

    def uses_tf32(self, device: str) -> bool:
        """Returns whether its matrix work would run in TF32 there, with torch as it is set now."""
        names = (step.name for step in self.graph.steps if step.matrix_flops)
        uses = (
            convolution_uses_tf32() if "convolution" in e else matmul_uses_tf32() for e in names
        )
        return device == "cuda" and any(uses)

    @property
    def precedence(self) -> tuple[bool, bool, int]:
        """Where regions overlap, the higher one has the steps, as when the model was cut."""
        steps = self.graph.steps
        is_pattern = any(each.region for each in self.patterns)
        return is_pattern, any(step.matrix_flops for step in steps), len(steps)
