"""Turns a graph into Python source in which single calls stand for its patterns."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.codegen.program import MOST_READS, Program
from harness.engine.graph.layouts import on_one_thread
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.patterns import Pattern, with_options
from harness.engine.graph.patterns.product import NARROW
from harness.engine.graph.products import EIGHT_BIT, is_wide
from harness.engine.graph.steps import Graph, Step


@dataclass(frozen=True)
class Choice:
    """How to write each family of patterns, where only timing tells which way is best."""

    options: dict[str, str] = field(default_factory=dict)  # any other family takes its first
    in_fp32: bool = False  # intermediate results stay in fp32, and nothing is assumed of routing
    only_products: bool = False  # all else stays as it is written
    kernels: Mapping[str, Any] = field(default_factory=dict)  # a library's, which come first

    def taking(self, family: str, option: str) -> "Choice":
        return dataclasses.replace(self, options=self.options | {family: option})


@dataclass(frozen=True)
class Unwritten:
    """Where a slow pattern stayed as it was, and why."""

    line: str
    why: str = ""


class Rewritten:
    """A Program, and what became of each pattern in it."""

    def __init__(self, program: Program, choice: Choice) -> None:
        self.program, self._choice = program, choice
        self.options: set[str] = set()  # those that some pattern was written with
        self.done: list[Pattern] = []
        self.by_kernel: dict[Pattern, str | None] = {}  # with the name of the library's call
        self.kernel_refusals: list[str] = []
        self.unwritten: dict[str, Unwritten] = {}  # the first of each kind
        self._has_loop_left = False

    @property
    def wide(self) -> list[Step]:
        """The products that still run in a wider precision than the floor assumes."""
        widened = [step for each in self.done if not each.keeps_eight_bits for step in each.steps]
        in_bf16 = [step for step in widened if step.precision in EIGHT_BIT]
        return [*filter(is_wide, self.program.steps), *in_bf16]

    def write(self, pattern: Pattern) -> None:
        """Writes the pattern as one call or, failing that, each of its parts."""
        try:
            if not self._with_kernel(pattern):
                self._with_any_option(pattern)
        except Mismatch as why:
            self.write_parts(pattern)
            if pattern.is_slow and not pattern.parts_suffice:
                self.unwritten.setdefault(pattern.kind, Unwritten(pattern.line, str(why)))
                self._has_loop_left |= pattern.is_loop
        else:
            self.done.append(pattern)

    def write_parts(self, pattern: Pattern) -> None:
        for part in pattern.parts:
            self.write(part)

    def _with_kernel(self, pattern: Pattern) -> bool:
        if kernel := self._choice.kernels.get(pattern.family):
            try:
                self.by_kernel[pattern] = pattern.write_kernel(self.program, kernel)
            except Mismatch as why:
                self.kernel_refusals.append(str(why))
        return pattern in self.by_kernel

    def _with_any_option(self, pattern: Pattern) -> None:
        """Takes the chosen option if it serves the pattern, and else the first that does."""
        options, choice = pattern.options(self.program.device), self._choice
        if not options or (choice.only_products and pattern.family != NARROW):
            raise Mismatch("no call of torch's gave its answer")
        refusals = []
        for option in dict.fromkeys([choice.options.get(pattern.family, options[0]), *options]):
            try:
                pattern.write(self.program, option, choice.in_fp32)
            except Unserved as why:
                refusals.append(why)
                continue
            self.options.add(option)
            return
        raise refusals[0]

    def read_on_the_host(self) -> None:
        """Makes the timed call read again each value that the reference read in Python.

        What Python made of such a value is in the steps as a fact, and must still be timed. A loop
        that is now one call takes its bounds on the device instead.
        """
        graph, has_loop = self.program.graph, any(each.is_loop for each in self.done)
        reads = [
            view
            for view in graph.host_reads
            if not view.constant and (view.dtype.is_floating_point or not has_loop)
        ]
        if len(reads) > MOST_READS or (self._has_loop_left and graph.is_sized_by_data):
            whys = (each.why for each in self.unwritten.values())
            raise Mismatch(
                next(whys, "the reference reads its inputs' values in Python, over and over")
            )
        for view in reads:
            self.program.require_same(view)


def families_in(patterns: list[Pattern], device: torch.device) -> dict[str, tuple[str, ...]]:
    """Returns the options of each family that has a choice to be made."""
    families = {each.family: each.options(device) for each in with_options(patterns, device)}
    return {family: options for family, options in families.items() if family != NARROW}


@on_one_thread()
def rewrite(
    graph: Graph, patterns: list[Pattern], choice: Choice, device: torch.device
) -> Rewritten:
    """Writes the whole graph. Raises Mismatch if it cannot be run again from its steps."""
    if graph.obstacles:
        raise Mismatch(graph.obstacle)
    if graph.left_in_grad:
        raise Mismatch("it leaves gradients in .grad")

    def written(in_parts: list[Pattern]) -> Rewritten:
        rewritten = Rewritten(Program(graph, device), choice)
        for pattern in patterns:
            (rewritten.write_parts if pattern in in_parts else rewritten.write)(pattern)
        rewritten.read_on_the_host()
        rewritten.program.finish()
        return rewritten

    first = written([])
    # A call does not return what lies within it, such as attention's scores. The rest may need it.
    repeated = [
        pattern
        for pattern in first.done
        if not pattern.is_loop
        and any(step.matrix_flops and step in first.program.steps for step in pattern.steps)
    ]
    return written(repeated) if repeated else first


def one_call(graph: Graph, patterns: list[Pattern], device: torch.device) -> tuple[str, Program]:
    """Returns the name and the program of a graph that is one call of torch's and nothing else."""
    if len(patterns) != 1 or graph.obstacles or graph.host_reads:
        raise Mismatch("it is not one call")
    program = Program(graph, device)
    name = patterns[0].write_one_call(program)
    program.finish()
    if program.steps:
        raise Mismatch("it does more than one call")
    return name, program
