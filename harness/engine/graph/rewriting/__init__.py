"""Turns a graph into Python source in which torch's best calls stand for its patterns."""

import contextlib

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.obstacles import Mismatch, Unserved, reason_of
from harness.engine.graph.patterns import Pattern, puts_in_doubt
from harness.engine.graph.patterns.attention.batches import AttentionKernel
from harness.engine.graph.patterns.attention.reading import Attention
from harness.engine.graph.patterns.attention.sequences import write_sequences
from harness.engine.graph.patterns.attention.writing import write_attention
from harness.engine.graph.patterns.convolution import write_convolution
from harness.engine.graph.patterns.experts.reading import Experts, Sequences
from harness.engine.graph.patterns.experts.writing import write_experts
from harness.engine.graph.patterns.product.narrow import write_narrow
from harness.engine.graph.patterns.product.quantised import write_quantised
from harness.engine.graph.products import (
    EIGHT_BIT,
    Convolution,
    Product,
    factors_of,
    is_wide,
)
from harness.engine.graph.rewriting.choices import Choice, family_of, options_of
from harness.engine.graph.steps import Graph, Step

BY_LIBRARY = "library"  # the option of attention that a kernel library serves
NARROW = "products"  # the option of a widened product, which has no other
# A loop that becomes no more calls than this loses little to a single one.
_FEW_CALLS = 4
# More calls than this would take minutes to compile, and more reads are those of a loop.
_MOST_CALLS, _MOST_READS = 32, 8


class Rewritten:
    def __init__(self, program: Program, choice: Choice, kernel: AttentionKernel | None) -> None:
        self.program, self._choice, self._kernel = program, choice, kernel
        self.options: set[str] = set()  # those that some pattern was written with
        self.done: list[Pattern] = []
        self.left: dict[str, str] = {}  # why, for each kind of pattern
        self._narrowed: list[Step] = []

    @property
    def wide(self) -> list[Step]:
        """The products that still run in a wider precision than the floor assumes."""
        in_bf16 = [step for step in self._narrowed if step.precision in EIGHT_BIT]
        return [*filter(is_wide, self.program.steps), *in_bf16]

    def write(self, pattern: Pattern) -> None:
        if isinstance(pattern, Product):
            self.write_products(pattern)
            return
        try:
            self._with_any_option(pattern)
            self._narrowed += pattern.products
            return
        except Exception as error:
            why = reason_of(error)
        if isinstance(pattern, Sequences) and len(pattern.parts) <= _MOST_CALLS:
            for part in pattern.parts:
                self.write(part)
            if len(pattern.parts) <= _FEW_CALLS:
                return
        else:
            self.write_products(pattern)
        if puts_in_doubt(pattern, self.program.graph):
            self.left.setdefault(pattern.kind, why)

    def write_products(self, pattern: Pattern) -> None:
        for factors in filter(None, map(factors_of, filter(is_wide, pattern.products))):
            with contextlib.suppress(Mismatch):
                self._with_any_option(Product(factors))
                continue
            with contextlib.suppress(Mismatch):
                write_narrow(self.program, factors, self._choice.careful)
                self.options.add(NARROW)
                self._narrowed.append(factors.step)

    def _with_any_option(self, pattern: Pattern) -> None:
        """The chosen one if it serves the pattern, and else the first that does."""
        family = family_of(pattern)
        if family not in self._choice.options:
            raise Mismatch("no call of torch's gave its answer")
        refusals, options = (
            [],
            (self._choice.options[family], *options_of(family, self.program.device)),
        )
        if self._kernel and family == "attention":
            options = BY_LIBRARY, *options
        for option in options:
            try:
                self._with(pattern, option)
            except Unserved as why:
                refusals.append(why)
                continue
            self.options.add(option)
            self.done.append(pattern)
            return
        raise refusals[0]

    def _with(self, pattern: Pattern, option: str) -> None:
        program, careful = self.program, self._choice.careful
        backend = self._kernel if self._kernel and option == BY_LIBRARY else option
        if isinstance(pattern, Attention):
            write_attention(program, pattern, backend)
        elif isinstance(pattern, Sequences):
            write_sequences(program, pattern, backend)
        elif isinstance(pattern, Experts):
            write_experts(program, pattern, careful)
        elif isinstance(pattern, Convolution):
            write_convolution(program, pattern.step, option)
        else:
            write_quantised(program, pattern.factors, option, careful)


def rewrite(
    graph: Graph,
    patterns: list[Pattern],
    choice: Choice,
    device: torch.device,
    kernel: AttentionKernel | None = None,
) -> Rewritten:
    """Raises Mismatch if the graph cannot be run again from its steps."""
    if graph.obstacle:
        raise Mismatch(graph.obstacle)

    def written(as_products: list[Pattern]) -> Rewritten:
        found = Rewritten(Program(graph, device), choice, kernel)
        for pattern in patterns:
            (found.write_products if pattern in as_products else found.write)(pattern)
        _read_on_the_host(found)
        found.program.finish()
        return found

    found = written([])
    # No kernel for attention returns its scores or its weights, which the rest may need.
    steps = found.program.steps
    if needed := [e for e in found.done if isinstance(e, Attention) and e.products[0] in steps]:
        found = written(list(needed))
    return found


def _read_on_the_host(found: Rewritten) -> None:
    """What Python made of an input's values is in the steps as a fact, and must still be timed.

    A loop that is now one call takes its bounds on the device. Any other value is read again.
    """
    graph = found.program.graph
    has_loop = any(isinstance(each, Sequences | Experts) for each in found.done)
    reads = [
        view
        for view in graph.host_reads
        if not view.constant and (view.dtype.is_floating_point or not has_loop)
    ]
    if len(reads) > _MOST_READS or Experts.kind in found.left:
        why = "the reference reads its inputs' values in Python, over and over"
        raise Mismatch(next(iter(found.left.values()), why))
    for view in reads:
        found.program.require_same(view)
