"""Runs the body of a loop over experts once, for all its turns.

The turns are read side by side. A tensor in them is the same in each, or has one shape in each and
is stacked, or has each turn's own rows and is joined in the order of the experts.
"""

import enum
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness.engine.graph.codegen.bounds import first_that, fixed, integers_in, possible_starts
from harness.engine.graph.codegen.program import Block
from harness.engine.graph.codegen.text import Code, called, listed, operator_of
from harness.engine.graph.layouts import Probe
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import aten
from harness.engine.graph.products import factors_of, running_dtype
from harness.engine.graph.steps import Graph, Step, View
from harness.engine.graph.tracing import At, copied_operand
from harness.engine.internals import tree_leaves, tree_map_only, tree_structure, tree_unflatten

_UNLIKE = "the turns of its loop are not alike"


class Kind(enum.Enum):
    SHARED = enum.auto()
    STACKED = enum.auto()
    ROWS = enum.auto()


@dataclass(frozen=True)
class Term:
    kind: Kind
    text: str
    dtype: torch.dtype  # a cast is put off until something needs it

    def cast(self, dtype: torch.dtype) -> Code:
        return Code(self.text if dtype == self.dtype else f"{self.text}.to({dtype})")


def origin(graph: Graph, view: View) -> Step | None:
    """The step that gives just this view. A part of a split is given as a slice or a select."""
    if view.source and any(each.value == view.value for each in view.source.writes):
        return view.source
    maker = graph.makers.get(view.value)
    if maker is None:
        return None
    if maker.writes:
        raise Mismatch("a tensor in its loop is written in parts")
    source, *rest = tree_map_only(View, lambda each: view.seen_as(each.value), maker.args)
    if isinstance(maker.result, View):
        return replace(maker, args=(source, *rest))
    index = [each.value for each in maker.result].index(view.value)
    if maker.name == "unbind":
        return Step(
            "select", aten.select.int, (source, maker.argument(1, "dim", 0), index), {}, view
        )
    dim = maker.argument(2, "dim", 0)
    start = sum(each.shape[dim] for each in maker.result[:index])
    return Step("slice", aten.slice.Tensor, (source, dim, start, start + view.shape[dim]), {}, view)


class Body:
    def __init__(self, block: Block, rows: list[int], total: list[int], in_fp32: bool) -> None:
        """`rows` are those of the turns that are read, and `total` those of every turn."""
        self._block, self._graph = block, block.program.graph
        self._rows, self._total, self._in_fp32 = rows, total, in_fp32
        self._terms: dict[object, Term] = {}
        self._named: dict[str, str] = {}
        self._ids: list[int] = []
        self._experts = 0
        self._ends = self._expert_of_row = ""
        self.is_static = True  # every token has the same number of rows

    def read(self, views: list[View]) -> Term:
        key = views[0].value, views[0].source, views[1].value, views[1].source
        if key not in self._terms:
            self._terms[key] = self._read(views)
        return self._terms[key]

    def indices(self, turns: list[list[View | None]]) -> list[str | None]:
        """Those of an index step, with each mask as the positions that it picks."""
        found: list[str | None] = []
        for views in zip(*turns, strict=True):
            if views[0] is None:
                found.append(None)
            elif views[0].dtype == torch.bool:
                picks = self._nonzero(list(views))
                found += [f"{picks}[:, {1 + dim}]" for dim in range(len(views[0].shape))]
            else:
                found.append(self.read(list(views)).text)
        return found

    def _let(self, stem: str, text: str) -> str:
        if text not in self._named:
            self._named[text] = self._block.let(stem, text)
        return self._named[text]

    def _read(self, views: list[View]) -> Term:
        first = views[0]
        if len({(each.value, each.source) for each in views}) == 1:
            return self._shared(first)
        found = [origin(self._graph, each) for each in views]
        steps = [each for each in found if each]
        if not steps:
            return self._separate(views)
        if len(steps) < len(views) or len({each.func for each in steps}) > 1:
            raise Mismatch(_UNLIKE)
        step = steps[0]
        if step.writes and copied_operand(step, narrows=True):
            return self.read([copied_operand(each, narrows=True) or first for each in steps])
        if factors_of(step):
            return self._product(steps)
        if step.name == "nonzero":
            return Term(Kind.ROWS, f"{self._nonzero(_column(steps, 0))}[:, 1:]", first.dtype)
        if step.name in ("select", "slice") and len({each.args[2:3] for each in steps}) > 1:
            return self._part(steps)
        if step.name == "index":
            return self._gather(steps)
        return self._applied(steps, first)

    def _shared(self, view: View) -> Term:
        if not view.shape or not view.dtype.is_floating_point:
            return Term(Kind.SHARED, self._block.tensor(view), view.dtype)
        probe = Probe(*view.shape)
        found = self._block.locate(probe, At(view, probe.whole()))
        return Term(Kind.SHARED, found.tensor(), found.dtype)

    def _shift(self, numbers: list[int]) -> int:
        """By how much they exceed the experts' numbers."""
        shifts = {number - own for number, own in zip(numbers, self._ids, strict=False)}
        if len(shifts) != 1 or len(set(self._ids)) < len(numbers):
            raise Mismatch("its loop does not take each expert once")
        return shifts.pop()

    def _separate(self, views: list[View]) -> Term:
        """Each expert has a weight of its own, as in a list of modules."""
        inputs = self._graph.inputs
        if not all(each.value in inputs for each in views):
            raise Mismatch(_UNLIKE)
        places = [inputs.index(each.value) for each in views]
        stride = math.gcd(*(each - places[0] for each in places))
        alike = [
            at
            for at in range(places[0] % stride, len(inputs), stride)
            if inputs[at].shape == views[0].shape
        ]
        if not self._ids:
            self._ids, self._experts = [alike.index(each) for each in places], len(alike)
        start = self._shift([alike.index(each) for each in places])
        texts = [
            self._block.tensor(View(inputs[at], None, False))
            for at in alike[start : start + self._experts]
        ]
        return Term(
            Kind.STACKED, self._let("stacked", f"torch.stack([{listed(texts)}])"), views[0].dtype
        )

    def _part(self, steps: list[Step]) -> Term:
        whole, (source, dim) = self.read(_column(steps, 0)), steps[0].args[:2]
        starts = [each.args[2] for each in steps]
        if whole.kind is not Kind.SHARED:
            raise Mismatch(_UNLIKE)
        if steps[0].name == "slice":
            if dim or [each.result.shape[0] for each in steps] != self._rows:
                raise Mismatch("its loop slices something other than rows")
            self._route_by_ranges(starts, source.shape[0])
            return replace(whole, kind=Kind.ROWS)
        if not self._ids:
            self._ids, self._experts = starts, source.shape[dim]
        text = f"{whole.text}.movedim({dim}, 0)" if dim else whole.text
        if (shift := self._shift(starts)) or source.shape[dim] != self._experts:
            text += f"[{shift}:{shift + self._experts}]"
        return Term(Kind.STACKED, text, whole.dtype)

    def _route_by_ranges(self, starts: list[int], total: int) -> None:
        if self._ends:
            return
        tried = list(possible_starts(integers_in(self._graph)))
        if not self._graph.host_reads:
            tried.append(fixed([0, *itertools.accumulate(self._total)]))
        turns = list(zip(self._ids, starts, self._rows, strict=True))
        bounds = first_that(
            lambda found: (
                len(found) == self._experts + 1
                and all(found[e : e + 2].tolist() == [start, start + n] for e, start, n in turns)
            ),
            tried,
            "where each expert's rows start",
        )
        self._ends = self._let("ends", f"{bounds.text(self._block)}[1:].int()")
        rows = f"torch.arange({total}, device=device)"
        self._expert_of_row = self._let(
            "expert", f"torch.searchsorted({self._ends}, {rows}, right=True)"
        )

    def _nonzero(self, views: list[View]) -> str:
        """Its first column is the expert."""
        mask, total = self.read(views), sum(self._total)
        if mask.kind is not Kind.STACKED:
            raise Mismatch(_UNLIKE)
        self.is_static &= not self._in_fp32 and total % max(views[0].shape) == 0
        method = f"nonzero_static(size={total})" if self.is_static else "nonzero()"
        picks = self._let("picks", f"{mask.text}.{method}")
        if not self._ends:
            counts = f"({mask.text} != 0).flatten(1).sum(1)"
            self._ends = self._let("ends", f"{counts}.cumsum(0, dtype=torch.int32)")
            self._expert_of_row = f"{picks}[:, 0]"
        return picks

    def _product(self, steps: list[Step]) -> Term:
        every = [each for each in map(factors_of, steps) if each]
        right = self.read([each.right for each in every])
        left, dtype = self.read([each.left for each in every]), running_dtype(steps[0].precision)
        if left.kind is not Kind.ROWS or right.kind is Kind.ROWS or steps[0].kwargs:
            raise Mismatch("a product in its loop is not of an expert's rows and its weights")
        a, b = left.cast(dtype), right.cast(dtype)
        text = f"{a} @ {b}"
        if right.kind is Kind.STACKED and steps[0].name == "bmm":
            text = f"{self._grouped(dtype)}({a}[0], {b}[:, 0], {self._ends})[None]"
        elif right.kind is Kind.STACKED:
            text = f"{self._grouped(dtype)}({a}, {b}, {self._ends})"
        if addends := [each.addend for each in every if each.addend]:
            dtype = steps[0].result.dtype
            bias = self._for_each_row(self.read(addends), addends[0], 2)
            text = f"({text}).to({dtype}) + {bias.cast(dtype)}"
        return Term(Kind.ROWS, self._let("y", text), dtype)

    def _grouped(self, dtype: torch.dtype) -> str:
        """Returns source for the grouped product. Only that of bf16 can be compiled."""
        if dtype == torch.bfloat16:
            return "torch._grouped_mm"
        call = "torch.compiler.disable(lambda *operands: torch._grouped_mm(*operands))"
        return self._block.setup().let("grouped", call)

    def _for_each_row(self, term: Term, view: View, dims: int) -> Term:
        if term.kind is not Kind.STACKED:
            return term
        shape = [-1, *([1] * dims + list(view.shape))[len(view.shape) + 1 :]]
        return Term(Kind.ROWS, f"{term.text}[{self._expert_of_row}].view({shape})", term.dtype)

    def _gather(self, steps: list[Step]) -> Term:
        table, indices = self.read(_column(steps, 0)), self.indices(_column(steps, 1))
        if table.kind is Kind.STACKED:
            indices.insert(0, self._expert_of_row)
        elif table.kind is Kind.ROWS:
            raise Mismatch("its loop picks from an expert's rows")
        text = f"{table.text}[{listed([each or ':' for each in indices])}]"
        return Term(Kind.ROWS, self._let("rows", text), table.dtype)

    def _applied(self, steps: list[Step], result: View) -> Term:
        step = steps[0]
        trees = [(each.args, each.kwargs) for each in steps]
        columns = [list(each) for each in zip(*map(tree_leaves, trees), strict=True)]
        terms = {
            at: self.read(each) for at, each in enumerate(columns) if isinstance(each[0], View)
        }
        has_rows = any(each.kind is Kind.ROWS for each in terms.values()) or self._rows in columns
        dtype = result.dtype if step.writes else terms[0].dtype
        stacks: dict[str, str] = {}  # by the name that one expert's part has
        leaves: list[Any] = []
        for at, column in enumerate(columns):
            if term := terms.get(at):
                if has_rows:
                    term = self._for_each_row(term, column[0], len(result.shape))
                leaf = term.cast(column[0].dtype if step.writes else dtype)
                if term.kind is Kind.STACKED:
                    stacks[f"own{at}"], leaf = leaf, Code(f"own{at}")
            elif all(each == column[0] for each in column):
                leaf = column[0]
            elif has_rows and column == self._rows:
                leaf = Code(f"len({self._expert_of_row})")
            elif not has_rows and isinstance(column[0], int):
                shift = self._shift(column)
                stacks["e"], leaf = (
                    f"torch.arange({shift}, {shift + self._experts}, device=device)",
                    Code("e"),
                )
            else:
                raise Mismatch(_UNLIKE)
            leaves.append(leaf)
        if step.fill is not None or not isinstance(step.result, View):
            raise Mismatch(f"its loop has {step.name} in it")
        operator = f"aten.{step.name}" if "e" in stacks else operator_of(step, in_place=False)
        text = called(operator, *tree_unflatten(leaves, tree_structure(trees[0])))
        if stacks:
            names, whole = listed(list(stacks)), listed(list(stacks.values()))
            text = f"torch.vmap(lambda {names}: {text})({whole})"
        kind = Kind.ROWS if has_rows else Kind.STACKED if stacks else Kind.SHARED
        return Term(kind, self._let("g", text), dtype)


def _column(steps: list[Step], position: int) -> list[Any]:
    return [step.args[position] for step in steps]
