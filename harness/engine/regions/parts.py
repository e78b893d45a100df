"""A span as a function: what it takes, what it gives, and its source."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness.engine.graph.codegen.function import function_text, is_blank
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Buffer, Graph, State, Step, Value, View, lineage
from harness.engine.regions.cutting import Span, readers_in, spans_of
from harness.engine.regions.watching import Watched

# A region takes what such a view was made from, so that a weight looks as it does in the model.
_SEEN_THROUGH = ("t", "detach", "alias", "expand", "unsqueeze")
_WHOLE = "whole task"  # the kind of a span that has all steps


@dataclass(frozen=True)
class Part:
    span: Span
    inputs: list[View]
    outputs: list[Value]  # each is a whole new tensor, or an input that was written to
    source: str  # of `reference`
    key: object  # equal for parts that are one region
    takes_blank: bool = False  # its last argument has no elements, and only names the device
    obstacle: str = ""  # why it has no source
    position: int = 0  # among all the parts
    # Where there are two cuts: the key of the pattern that makes them differ, and which this is in.
    contest: object = None
    is_split: bool = False


def parts_of(watched: Watched, both_cuts: bool = False) -> list[Part]:
    """Returns the model's parts in order.

    With `both_cuts`, the parts around a pattern are followed by those of the other cut, where a
    product could do some of the pattern as its epilogue.
    """
    maker, whole = _PartMaker(watched), spans_of(watched)
    split = spans_of(watched, split=True) if both_cuts else whole
    read_in_python = {view.source for view in watched.graph.host_reads}
    parts: list[Part] = []
    for ours, theirs in _alike(whole, split):
        own, steps = list(map(maker.part, ours)), {step for span in ours for step in span.steps}
        kinds = {span.kind for span in theirs}
        pattern = next((part for part in own if part.span.kind not in kinds), None)
        if pattern and any(e.matrix_flops for e in steps) and steps.isdisjoint(read_in_python):
            own = [dataclasses.replace(each, contest=pattern.key) for each in own]
            own += [
                dataclasses.replace(maker.part(span), contest=pattern.key, is_split=True)
                for span in theirs
            ]
        parts += own
    return [dataclasses.replace(part, position=at) for at, part in enumerate(parts)]


def whole_part(watched: Watched) -> Part:
    span = Span(_WHOLE, watched.graph.steps, watched.graph.steps[0])
    return _PartMaker(watched).part(span)


def _alike(ours: list[Span], theirs: list[Span]) -> Iterator[tuple[list[Span], list[Span]]]:
    """Yields the shortest runs of spans that hold the same steps in both cuts."""
    pending = iter(theirs)
    one, other, unmatched = list[Span](), list[Span](), set[Step]()
    for span in ours:
        one.append(span)
        unmatched ^= set(span.steps)
        while sum(len(e.steps) for e in other) < sum(len(e.steps) for e in one):
            other.append(next(pending))
            unmatched ^= set(other[-1].steps)
        if not unmatched:
            yield one, other
            one, other = [], []


class _PartMaker:
    def __init__(self, watched: Watched) -> None:
        self._watched, self._graph = watched, watched.graph
        self._readers = readers_in(self._graph.steps)
        self._forward_readers = readers_in([e for e in self._graph.steps if not e.is_backward])
        self._fused = {e.region for each in watched.patterns for e in (each, *each.parts)}
        self._kept = {view.state for view in (*self._graph.outputs, *self._graph.host_reads)}

    def part(self, span: Span) -> Part:
        watched, graph = self._watched, self._graph
        steps = [step for step in span.steps if any(view.elements for view in step.writes)]
        inputs = _inputs(graph, steps)
        outputs, given = self._outputs(steps, inputs, self._readers), [e.value for e in inputs]
        if span.kind in self._fused and not any(e.is_backward or e.matrix_flops for e in steps):
            # A pattern's kernel saves what its own backward pass needs, and not what torch's does.
            outputs = self._outputs(steps, inputs, self._forward_readers) or outputs
        phase = watched.phase_of(span.main)
        if (kernel := watched.own_kernels.get(span.main)) and span.kind != _WHOLE:
            return Part(span, inputs, outputs, "", (phase, kernel))
        try:
            source, takes_blank = function_text(graph, watched.on_the_host, steps, given, outputs)
        except Mismatch as why:
            return Part(span, inputs, outputs, "", (phase, span.kind, str(why)), obstacle=str(why))
        forms = tuple((each.shape, each.strides, each.dtype) for each in given)
        masks = tuple(_digest(watched, each) for each in inputs if span.kind == "attention")
        return Part(span, inputs, outputs, source, (phase, source, forms, masks), takes_blank)

    def _outputs(
        self, steps: list[Step], inputs: list[View], readers: dict[State, list[Step]]
    ) -> list[Value]:
        """Returns what is read later, and any result that nothing reads: the model pays for it."""
        given, own = {view.buffer: view.value for view in inputs}, set(steps)
        outputs = []
        for step in steps:
            states: dict[View, State] = {view: (view.buffer, step) for view in step.writes}
            is_read = any(each in self._readers or each in self._kept for each in states.values())
            kept = [
                view
                for view, state in states.items()
                if state in self._kept
                or view.buffer in given
                or not own.issuperset(readers.get(state, ()))
            ]
            for view in kept if is_read else kept or step.writes[:1]:
                if not is_blank(self._graph, view.value):
                    outputs.append(given.get(view.buffer) or lineage(self._graph, view.value)[-1])
        return list(dict.fromkeys(outputs))


def _digest(watched: Watched, view: View) -> bytes | None:
    """Returns a hash of a mask, since layers that differ only in that do different work."""
    sample = watched.sample_of(view)
    is_mask = sample and sample.data is not None and len(view.shape) > 1
    return hashlib.sha256(sample.part(view.value)).digest() if sample and is_mask else None


def _inputs(graph: Graph, steps: list[Step]) -> list[View]:
    """Returns what the steps read. Views of one tensor come as the least that holds them all."""
    made: set[Buffer] = set()
    uses: dict[Value, list[View]] = defaultdict(list)  # by the whole tensor
    for step in steps:
        for view in (each for each in step.operands if each.buffer not in made):
            if is_blank(graph, view.value):
                continue
            uses[lineage(graph, view.value)[-1]].append(view)
        made |= {view.buffer for view in step.writes} - {view.buffer for view in step.operands}
    inputs = []
    for views in uses.values():
        first, *rest = (lineage(graph, view.value) for view in views)
        shared = [value for value in first if all(value in each for each in rest)]
        while len(shared) > 1 and graph.makers[shared[0]].name in _SEEN_THROUGH:
            del shared[0]
        inputs.append(views[0].seen_as(shared[0]))
    return inputs
