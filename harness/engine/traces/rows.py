"""Gathers a trace's kernels into regions, so that each kernel's time is in exactly one."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.events import TraceRead
from harness.core.kernel_names import short_kernel_name
from harness.core.regions import COMPUTE, OPTIMISER, Region, RegionFile, Traced, region_name
from harness.engine.graph.obstacles import Mismatch
from harness.engine.traces import reading
from harness.engine.traces.growing import growing, lengths_of
from harness.engine.traces.nesting import (
    AUTOGRAD,
    HOST_TIME,
    Kernel,
    Node,
    busy_and_span_us,
    call_tree,
)
from harness.engine.traces.reading import HOW_TO_RECORD, Call, read_trace
from harness.engine.traces.rebuilding import described, does_work_itself, operator_of, rebuilt
from harness.system.errors import BadInput
from harness.system.limits import MOST_TRACE_ROWS
from harness.system.text import shortened

_TF32 = re.compile(r"[tx]f32|s1688|s16816", re.IGNORECASE)
_OF_AN_OPTIMISER = re.compile(r"aten::_(foreach|fused)_")
_MOST_MODULES, _MOST_CHARACTERS = 4, 300


@dataclass
class _Row:
    stem: str  # of its region's name
    operator: str
    why_no_task: str = ""
    kind: str = COMPUTE
    call: Call | None = None  # if it has one shape
    calls: int = 0
    time_us: float = 0
    modules: Counter[str] = field(default_factory=Counter)
    uses_tf32: bool = False

    def take(self, other: "_Row") -> None:
        self.calls += other.calls
        self.time_us += other.time_us
        self.modules += other.modules
        self.uses_tf32 |= other.uses_tf32


def regions_in(path: Path) -> TraceRead:
    """Reads a trace, and returns its regions with the longest first."""
    trace = read_trace(path)
    root = call_tree(trace)
    if not trace.has_shapes and any(map(_launches_operators, root.with_all_below())):
        raise BadInput(f"{path} was recorded without shapes. {HOW_TO_RECORD}")
    rows = sorted(_merged(_Rows(root).rows), key=lambda each: -each.time_us)
    if not any(each.time_us for each in rows):
        raise BadInput(f"nothing in {path} took any time. {HOW_TO_RECORD}")
    # On AMD's cards, kernels have other numbers for their devices than the list of cards has.
    used = {each.device for each in trace.device} & trace.cards.keys() or trace.cards.keys()
    cards = {trace.cards[each] for each in used}
    warnings = []
    if trace.has_shapes and not trace.has_strides:
        warnings.append("The trace has no strides, so every tensor is taken to be contiguous.")
    if (count := len({each.device for each in trace.device})) > 1:
        warnings.append(f"The trace has kernels on {count} GPUs, and each time is their sum.")
    card = " and ".join(sorted(cards)) if trace.device else None
    return TraceRead(
        _files(_fewer(rows)), card, *busy_and_span_us(trace), trace.steps, tuple(warnings)
    )


def _launches_operators(node: Node) -> bool:
    return bool(node.times_us and operator_of(node.call))


class _Rows:
    def __init__(self, root: Node) -> None:
        self._rows: dict[Hashable, _Row] = {}
        self._rebuilt = functools.cache(_why_not_rebuilt)
        self._does_work = functools.cache(does_work_itself)
        self._visit(root, False)

    @property
    def rows(self) -> list[_Row]:
        return list(self._rows.values())

    def _add(self, row: _Row) -> None:
        key = row.call or (row.stem, row.operator, row.why_no_task)
        if self._rows.setdefault(key, row) is not row:
            self._rows[key].take(row)

    def _visit(self, node: Node, is_of_autograd: bool) -> None:
        """Gives a row to the outermost operator that can be rebuilt, with all that it launched."""
        call, children = node.call, [each for each in node.children.values() if each.calls]
        why = self._why_not(node)
        if not why:
            kernels = (e.name for each in node.with_all_below() for e in each.times_us)
            row = _of_operator(node, "", node.total_us)
            self._add(dataclasses.replace(row, uses_tf32=any(map(_TF32.search, kernels))))
            return
        if call.name.startswith(reading.OPTIMISER):
            own = [each for each in children if _OF_AN_OPTIMISER.match(each.call.name)]
            children = [each for each in children if each not in own]
            name, said = call.name.removeprefix(reading.OPTIMISER), "the trace lacks its weights"
            if time_us := sum(each.total_us for each in own):
                self._add(_Row(OPTIMISER, name, said, calls=node.calls, time_us=time_us))
        self._add_own(node, why, is_of_autograd or call.name.startswith(AUTOGRAD))
        for child in children:
            self._visit(child, call.name.startswith(AUTOGRAD))

    def _why_not(self, node: Node) -> str:
        """Says why the operator is no task, or returns nothing if it is one."""
        call = node.call
        if call.is_generated:
            return "it is a kernel of torch.compile's"
        if not operator_of(call):
            return "torch has no such operator"
        # Autocast or a tensor subclass has called it again, with the arguments that count.
        within = [each.call for each in node.with_all_below() if each is not node]
        if any(each.name == call.name or not each.name.startswith("aten::") for each in within):
            return "it has other arguments than the operators within it"
        if not (self._does_work(call) or node.times_us.keys() - {HOST_TIME}):
            return "it does no work itself"
        return self._rebuilt(call)

    def _add_own(self, node: Node, why: str, is_of_autograd: bool) -> None:
        """Adds the kernels that an operator without a task launched itself."""
        call, time_us = node.call, sum(node.times_us.values())
        if HOST_TIME in node.times_us:
            is_idle = operator_of(call) and (not self._does_work(call) or "within" in why)
            is_node = is_of_autograd and re.search(
                r"Backward\d|AccumulateGrad|^autograd", call.name
            )
            if is_idle or is_node or call.name.startswith((reading.OPTIMISER, "detach")):
                said = "views, allocations and torch's own bookkeeping"
                self._add(
                    _Row("overhead", said, "it does no work", calls=node.calls, time_us=time_us)
                )
            else:
                self._add(_of_operator(node, why, time_us))
        elif node.times_us and (call.is_generated or re.fullmatch(r"\w+::[\w.]+", call.name)):
            self._add(_of_operator(node, why, time_us))
        else:
            for kernel in node.times_us:
                self._add(_of_kernel(node, kernel))


def _why_not_rebuilt(call: Call) -> str:
    try:
        rebuilt(call)
    except Mismatch as why:
        return str(why)
    return ""


def _of_operator(node: Node, why: str, time_us: float) -> _Row:
    stem = re.sub(r"_\d+$", "", node.call.name.rpartition("::")[2])
    stem = re.sub(r"^_*scaled_dot_product_(\w+_)?attention(_for_cpu)?", "attention", stem)
    figures = node.calls, time_us, node.modules.copy()
    return _Row(stem, described(node.call), why, COMPUTE, node.call, *figures)


def _of_kernel(node: Node, kernel: Kernel) -> _Row:
    name, why = short_kernel_name(kernel.name), "no operator in the trace launched it"
    if kernel.kind != COMPUTE:
        why = f"it is a {kernel.kind}"
    elif kernel.is_in_graph:
        why = "it ran in a CUDA graph"
    elif node.call.name:
        why = "it was launched outside torch's operators"
    said = f"{name}, grid {'×'.join(map(str, kernel.grid))}" if kernel.grid else name
    stem = name.partition(" (")[0].rstrip(">").rpartition("<")[2]
    figures = node.launches[kernel], node.times_us[kernel]
    return _Row(stem, said, why, kernel.kind, None, *figures)


def _merged(rows: list[_Row]) -> list[_Row]:
    """Makes one row of those that differ only in a length that rises by one, as in decoding."""
    shaped = [(row, row.call) for row in rows if row.call]
    forms = [repr((call.name, call.types, call.sizes, call.values)) for _, call in shaped]
    merged = [row for row in rows if not row.call]
    for group in growing(forms):
        members = [shaped[at][0] for at in group]
        kept = members[_middle_of(members)]
        for each in members:
            if each is not kept:
                kept.take(each)
        if len(group) > 1:
            kept.operator += f", for {lengths_of([forms[at] for at in group])}"
        merged.append(kept)
    return merged


def _middle_of(series: list[_Row]) -> int:
    """Returns the position in a series whose length is the mean over all its calls."""
    return round(sum(at * e.calls for at, e in enumerate(series)) / sum(e.calls for e in series))


def _fewer(rows: list[_Row]) -> list[_Row]:
    """Sums the shortest rows of each kind, where there are too many."""
    others: dict[str, _Row] = {}
    for row in rows[MOST_TRACE_ROWS:]:
        said = f"what is left after the {MOST_TRACE_ROWS} longest rows"
        others.setdefault(row.kind, _Row("other", said, "it has many shapes", row.kind)).take(row)
    return [*rows[:MOST_TRACE_ROWS], *others.values()]


def _files(rows: list[_Row]) -> tuple[RegionFile, ...]:
    counts, files = Counter[str](), []
    for row in rows:
        stem = re.sub(r"[\W_]+", "_", row.stem, flags=re.ASCII)[:48].strip("_").lower() or "kernel"
        counts[stem] += 1
        task = rebuilt(row.call) if row.call and not row.why_no_task else None
        operator, made_up = shortened(row.operator, _MOST_CHARACTERS), task.made_up if task else ()
        modules = [name for name, _ in row.modules.most_common(_MOST_MODULES) if name]
        region = Region(
            region_name(stem, counts[stem]),
            row.calls,
            shortened(", ".join(modules), _MOST_CHARACTERS),
            why_no_task=row.why_no_task,
            traced=Traced(row.time_us, operator, row.kind, made_up, row.uses_tf32),
        )
        files.append(RegionFile(region, task.text if task else ""))
    return tuple(files)
