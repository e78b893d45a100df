"""Turns a graph into Python source in which torch's best calls stand for its patterns."""

from dataclasses import dataclass, field

import torch

from harness.engine.graph.patterns import Pattern
from harness.engine.graph.patterns.attention import Attention
from harness.engine.graph.patterns.expressions import Mismatch
from harness.engine.graph.patterns.loops import Experts, Sequences
from harness.engine.graph.patterns.products import Convolution, Product, factors_of, is_wide
from harness.engine.graph.rewriting.attention import write_attention
from harness.engine.graph.rewriting.choices import Choice, Unserved, field_for, options_of
from harness.engine.graph.rewriting.convolutions import write_convolution
from harness.engine.graph.rewriting.experts import write_experts
from harness.engine.graph.rewriting.products import write_narrow, write_quantised
from harness.engine.graph.rewriting.program import Program
from harness.engine.graph.rewriting.sequences import write_sequences
from harness.engine.graph.steps import Graph, Step

# A loop that becomes no more calls than this loses little to a single one.
_FEW_CALLS = 4


@dataclass
class Rewritten:
    program: Program
    options: set[str] = field(default_factory=set)  # those that some pattern was written with
    left: dict[str, str] = field(default_factory=dict)  # why, for each kind of pattern
    wide: list[Step] = field(default_factory=list)  # the products that still run too wide


def rewrite(
    graph: Graph, patterns: list[Pattern], choice: Choice, device: torch.device
) -> Rewritten:
    """Raises Mismatch if the graph cannot be run again from its steps."""
    if graph.obstacle:
        raise Mismatch(graph.obstacle)
    writer = _Writer(graph, patterns, choice, device, set())
    # No kernel for attention returns its scores or its weights.
    if needed := {
        each
        for each in patterns
        if isinstance(each, Attention)
        and each.products[0] in writer.program.steps
        and each in writer.done
    }:
        writer = _Writer(graph, patterns, choice, device, set(needed))
    has_loop = any(isinstance(each, Sequences | Experts) for each in writer.done)
    reads = [view for view in graph.host_reads if not view.constant]
    reasons = "".join(f", and {why}" for why in list(writer.found.left.values())[:1])
    if any(view.dtype.is_floating_point or not has_loop for view in reads):
        raise Mismatch(f"Python reads its inputs' values{reasons}")
    for step in writer.program.steps:
        if step.sized_by_data and not all(each.constant for each in step.reads):
            raise Mismatch(f"the size of its {step.name} depends on its inputs' values{reasons}")
    return writer.found


class _Writer:
    def __init__(
        self,
        graph: Graph,
        patterns: list[Pattern],
        choice: Choice,
        device: torch.device,
        as_products: set[Pattern],
    ) -> None:
        self.program, self._choice = Program(graph, device), choice
        self.found, self.done = Rewritten(self.program), set[Pattern]()
        for pattern in patterns:
            if pattern in as_products:
                self._write_products(pattern)
            else:
                self._write(pattern)
        self.program.finish()
        self.found.wide += [step for step in self.program.steps if is_wide(step)]

    def _write(self, pattern: Pattern) -> None:
        if isinstance(pattern, Product):
            self._write_products(pattern)
            return
        try:
            self._with_any_option(pattern)
        except Mismatch as why:
            if isinstance(pattern, Sequences) and not self.program.graph.host_reads:
                for part in pattern.parts:
                    self._write(part)
                if len(pattern.parts) <= _FEW_CALLS:
                    return
            else:
                self._write_products(pattern)
            if not isinstance(pattern, Convolution):
                self.found.left.setdefault(pattern.kind, str(why))
        else:
            eight_bit = [each for each in pattern.products if each.precision in ("fp8", "int8")]
            self.found.wide += eight_bit

    def _write_products(self, pattern: Pattern) -> None:
        for factors in (factors_of(step) for step in pattern.products if is_wide(step)):
            if factors is None:
                continue
            product, is_quantised = Product(factors), factors.step.precision in ("fp8", "int8")
            try:
                self._with_any_option(product)
            except Mismatch:
                if is_quantised:
                    write_narrow(self.program, factors, self._choice.careful)
                    self.found.wide.append(factors.step)
                    self.found.options.add("")

    def _with_any_option(self, pattern: Pattern) -> None:
        """The chosen one if it serves the pattern, and else the first that does."""
        name = field_for(pattern)
        options = (
            [getattr(self._choice, name), *options_of(name, self.program.device)] if name else [""]
        )
        if options[0] is None:
            raise Mismatch("no kernel gave its answer")
        refusals = []
        for option in dict.fromkeys(options):
            try:
                self._with(pattern, option)
            except Unserved as why:
                refusals.append(why)
                continue
            self.found.options.add(option)
            self.done.add(pattern)
            return
        raise refusals[0]

    def _with(self, pattern: Pattern, option: str) -> None:
        program, choice = self.program, self._choice
        if isinstance(pattern, Attention):
            write_attention(program, pattern, option)
        elif isinstance(pattern, Sequences):
            write_sequences(program, pattern, option)
        elif isinstance(pattern, Experts):
            write_experts(program, pattern, choice)
        elif isinstance(pattern, Convolution):
            write_convolution(program, pattern.step, option)
        elif pattern.factors.step.precision in ("fp8", "int8"):
            write_quantised(program, pattern.factors, option, choice.careful)
        else:
            write_narrow(program, pattern.factors, choice.careful)
