"""One element of a mask, a bias or a changed score, as a formula of its coordinates."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.engine.graph.evaluating import evaluate
from harness.engine.graph.layouts import Layout, Probe, ravel
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import aten
from harness.engine.graph.steps import Graph, View
from harness.engine.graph.tracing import At, Source, Written, source_of
from harness.engine.internals import tree_map_only


class Variable(enum.Enum):
    SCORE = "score"  # the product of a query and a key
    LSE = "lse"  # the log-sum-exp of a row's final scores


@dataclass(frozen=True)
class Position:
    layout: Layout


@dataclass(frozen=True, eq=False)
class Call:
    func: Any  # an operator that picks its own overload
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Lookup:
    view: View
    args: tuple[Any, ...]  # an index for each of its dimensions


# A Source is an element of a tensor, at a position that follows from the coordinates alone.
Formula = Variable | Position | Source | Lookup | Call | int | float | bool


def call(func: Any, *args: Any, **kwargs: Any) -> Call:
    return Call(func, args, kwargs)


def all_of(conditions: Sequence[Formula]) -> Formula:
    return functools.reduce(functools.partial(call, aten.bitwise_and), conditions)


def parts_of(formula: Any) -> Iterator[Any]:
    yield formula
    for each in formula.args if isinstance(formula, Call | Lookup) else ():
        yield from parts_of(each)


def layouts_in(formula: Formula) -> list[Layout]:
    return [each.layout for each in parts_of(formula) if isinstance(each, Position | Source)]


def tensors_of(formula: Formula | None) -> list[View]:
    return [each.view for each in parts_of(formula) if isinstance(each, Source | Lookup)]


def is_constant(formula: Formula) -> bool:
    return all(view.constant for view in tensors_of(formula))


def formula_of(
    graph: Graph, probe: Probe, at: At, known: Callable[[Written], Formula | None] = lambda _: None
) -> Formula:
    """`known` may stand in for any step."""
    written = at.written
    if written is not None:
        found = known(written)
        if found is None:
            found = _spelled_out(probe, written, lambda a: formula_of(graph, probe, a, known))
        if found is not None:
            return found
    source = source_of(graph, probe, at)
    if source is None:
        raise Mismatch(f"{at.view.description}, a mask or a bias, is laid out irregularly")
    return source


def _spelled_out(probe: Probe, written: Written, inner: Callable[[At], Formula]) -> Formula | None:
    step, dtype = written.step, written.result.dtype
    if step.fill is not None:
        return bool(step.fill) if dtype == torch.bool else step.fill
    if step.name == "arange" and (layout := probe.fit(written.flat)):
        start, by = step.args[0] if step.args[1:] else 0, step.argument(2, "step", 1)
        counted: Formula = Position(layout) if by == 1 else call(aten.mul, Position(layout), by)
        counted = call(aten.add, counted, start) if start else counted
        return _cast(counted, dtype) if dtype.is_floating_point else counted
    if step.name in ("tril", "triu"):
        rows, cols = (probe.fit(each) for each in written.coordinates[-2:])
        if rows and cols:
            ahead = call(aten.sub, Position(cols), Position(rows))
            keeps = aten.le if step.name == "tril" else aten.ge
            kept = call(keeps, ahead, step.argument(1, "diagonal", 0))
            source = inner(written.operand(step.args[0]))
            if dtype == torch.bool:
                return kept if source is True else call(aten.bitwise_and, kept, source)
            return call(aten.where, kept, source, 0.0 if dtype.is_floating_point else 0)
    if step.name in ("index", "embedding"):
        return _looked_up(probe, written, inner)
    name = _LOGICAL.get(step.name, step.name)
    if not (step.elementwise or step.name in _LOGICAL) or not hasattr(aten, name):
        return None
    args = tree_map_only(View, lambda view: inner(written.operand(view)), step.args)
    if name in ("clone", "_to_copy", "copy"):
        source = step.args[1] if name == "copy" else step.args[0]
        copied: Formula = args[1] if name == "copy" else args[0]
        return copied if source.dtype == dtype else _cast(copied, dtype)
    if name == "masked_fill":
        return call(aten.where, args[1], args[2], args[0])
    if all(isinstance(each, int | float) for each in args):
        folded: float = getattr(aten, name)(torch.tensor(args[0]), *args[1:], **step.kwargs).item()
        return folded
    return Call(getattr(aten, name), tuple(args), step.kwargs)


def _looked_up(probe: Probe, written: Written, inner: Callable[[At], Formula]) -> Formula | None:
    """Such as a bias for each distance, which need not be laid out for each pair."""
    step, table = written.step, written.step.args[0]
    indices = step.args[1] if step.name == "index" else [step.args[1]]
    first = next(at for at, each in enumerate(indices) if each)
    if step.sized_by_data or None in indices[first:]:
        return None
    end = len(written.coordinates) - (len(table.shape) - len(indices))
    kept = [probe.fit(e) for e in (*written.coordinates[:first], *written.coordinates[end:])]
    if None in kept:
        return None
    args: list[Formula] = [Position(each) for each in kept if each]
    args[first:first] = [
        inner(At(each, ravel(written.coordinates[first:end], each.shape, written.like)))
        for each in indices[first:]
    ]
    return Lookup(table, tuple(args))


_LOGICAL = {
    f"__{in_place}{name}": f"bitwise_{name}"
    for in_place in ("", "i")
    for name in ("and", "or", "xor")
}


def _cast(formula: Formula, dtype: torch.dtype) -> Formula:
    if isinstance(formula, int | float):
        cast: float = torch.tensor(formula).to(dtype).item()
        return cast
    return call(Tensor.to, formula, dtype)


class Evaluator:
    """Raises Unknown where a formula needs values that the graph does not have."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tensors: dict[View, Tensor] = {}
        self.device = torch.device("cpu") if graph.device.type == "meta" else graph.device

    def __call__(self, formula: Any, coordinates: Sequence[Tensor], **variables: Tensor) -> Any:
        if isinstance(formula, Variable):
            return variables[formula.value]
        if isinstance(formula, Position):
            return formula.layout.at(coordinates)
        if isinstance(formula, Source):
            flat = self._tensor(formula.view).permute(tuple(formula.order)).flatten()
            return flat[formula.layout.at(coordinates)]
        if not isinstance(formula, Call | Lookup):
            return formula
        args = [self(each, coordinates, **variables) for each in formula.args]
        if isinstance(formula, Lookup):
            return self._tensor(formula.view)[tuple(args)]
        if not isinstance(args[0], Tensor):
            args[0] = torch.tensor(args[0], device=self.device)
        return formula.func(*args, **formula.kwargs)

    def _tensor(self, view: View) -> Tensor:
        if view not in self._tensors:
            self._tensors[view] = evaluate(self._graph, view).to(self.device)
        return self._tensors[view]
