"""Attention as kernel libraries take it: a batch of sequences whose keys lie in pages."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.layouts import Layout
from harness.engine.graph.obstacles import Unserved
from harness.engine.graph.patterns.attention.backends import Operands, Results
from harness.engine.graph.patterns.attention.formulas import (
    Evaluator,
    Formula,
    layouts_in,
    tensors_of,
)
from harness.engine.graph.patterns.attention.reading import WIDTH, Attention

LN_2 = math.log(2)


@dataclass(frozen=True)
class Batch:
    """All that a library may plan for. Its tensors are int32, on the CPU."""

    query_starts: Tensor  # and then the end of the last
    lengths: Tensor  # of each sequence's keys
    pages: Tensor  # those of one sequence after another
    page: int  # its size, in tokens
    heads: int
    key_heads: int
    widths: tuple[int, int]  # of the keys, and of the values
    dtype: torch.dtype
    scale: float
    cap: float  # scores become cap · tanh(score / cap). 0 for none
    window: tuple[int | None, int | None]  # how far a query sees, if the last is at the last key
    is_latent: bool  # the values are the first part of the keys
    wants_lse: bool

    @property
    def page_starts(self) -> Tensor:
        counts = (self.lengths + self.page - 1) // self.page
        return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()

    @property
    def is_decoding(self) -> bool:
        return bool((self.query_starts.diff() == 1).all())

    @property
    def is_packed(self) -> bool:
        """Whether each sequence's keys follow the last one's, from the start of the cache."""
        in_order = torch.equal(self.pages, torch.arange(len(self.pages), dtype=torch.int32))
        return in_order and not (self.lengths % self.page).any()


# It takes a list of queries and one of keys, whose products add up to the scores, and the values.
# Queries are [tokens, heads, width], or [sequences, positions, heads, width] if none is ragged.
# Keys and values are [pages, slots, heads, width]. It gives the output and the log-sum-exp or None,
# with the queries' tokens and heads in that order.
Attend = Callable[[list[Tensor], list[Tensor], Tensor], tuple[Tensor, Any]]


@dataclass(frozen=True)
class AttentionKernel:
    fits: Callable[[Batch], bool]
    plan: Callable[[Batch, torch.device], Attend]  # untimed
    has_gradient: bool = False
    is_base_two: bool = False  # its log-sum-exp is


def planned(
    block: Block, kernel: AttentionKernel, batch: Batch, given: Operands, shape: tuple[int, ...]
) -> Results:
    """`shape` is that of the log-sum-exp, which comes in the kernel's own base."""
    if not kernel.fits(batch):
        raise Unserved("it has no kernel for this attention")
    program = block.program
    plan, held = program.name("plan"), program.name("batch")
    program.held |= {plan: kernel.plan, held: batch}
    attend = block.setup().let("attend", f"torch.compiler.disable({plan}({held}, device))")
    out, lse = program.name("out"), program.name("lse")
    operands = f"[{', '.join(given.queries)}], [{', '.join(given.keys)}], {given.values}"
    block.lines.append(f"{out}, {lse} = {attend}({operands})")
    block.lines.append(f"{out} = {out}.reshape({(*shape, given.widths[1])})")
    block.lines += [f"{lse} = {lse}.reshape({shape})"] if given.wants_lse else []
    return out, lse


def scale_and_cap(attention: Attention) -> tuple[float, float]:
    """Of scores that are changed to cap · tanh(scale · score / cap), or else 1 and 0."""
    changed = attention.scores.changed
    if changed is None:
        return 1.0, 0.0
    scores = torch.tensor([1e-6, 1e12, -300, -7, 0.5, 20, 900], dtype=torch.float64)
    if (found := _values_of(attention, changed, score=scores)) is not None:
        scale, cap = float(found[0] / scores[0]), float(found[1])
        if min(scale, cap) > 0 and found.allclose(cap * (scale * scores / cap).tanh()):
            return scale, cap
    raise Unserved("it changes scores in no way but by a cap")


def is_in_base_two(attention: Attention, statistic: Formula) -> bool:
    """Whether the statistic is the log-sum-exp to that base."""
    lse = torch.tensor([-3.0, 0.5, 11.0], dtype=torch.float64)
    found = _values_of(attention, statistic, lse=lse)
    return found is not None and found.allclose(lse / LN_2)


def _values_of(attention: Attention, formula: Formula, **variables: Tensor) -> Tensor | None:
    """None for a formula that depends on more than these."""
    if layouts_in(formula) or tensors_of(formula):
        return None
    evaluate = Evaluator(attention.graph)
    given = {name: each.to(evaluate.device) for name, each in variables.items()}
    found: Tensor = evaluate(formula, [], **given).cpu().double()
    return found


def begins_alike(keys: Layout, values: Layout) -> bool:
    """Whether, within one tensor, the values are the first elements of the keys."""
    strides = [[stride for _, stride in each.axes[WIDTH]] for each in (keys, values)]
    is_alike = keys.offset == values.offset and keys.axes[:WIDTH] == values.axes[:WIDTH]
    return is_alike and strides[0] == strides[1] and values.sizes[WIDTH] <= keys.sizes[WIDTH]
