"""A span as a function: what it takes, what it gives, and its source."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from harness.engine.graph.codegen.text import Code, called, listed, step_text, view_text
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.operators import FUSED_ATTENTION
from harness.engine.graph.steps import Buffer, Graph, Step, Value, View
from harness.engine.internals import arguments_of
from harness.engine.regions.cutting import Span, State, readers_in, spans_of
from harness.engine.regions.watching import Watched

# A region takes what such a view was made from, so that a weight looks as it does in the model.
_SEEN_THROUGH = ("t", "detach", "alias", "expand", "unsqueeze")


@dataclass(frozen=True)
class Part:
    span: Span
    inputs: list[View]
    outputs: list[Value]  # each is a whole new tensor, or an input that was written to
    source: str  # of `reference`
    key: object  # equal for parts that are one region
    takes_blank: bool = False  # its last argument has no elements, and only names the device
    obstacle: str = ""  # why it has no source


def parts_of(watched: Watched, spans: list[Span] | None = None) -> list[Part]:
    graph = watched.graph
    last_read = {state: steps[-1].index for state, steps in readers_in(graph.steps).items()}
    for view in (*graph.outputs, *graph.host_reads):
        last_read[view.buffer, view.source] = len(graph.steps)
    return [_part(watched, span, last_read) for span in spans or spans_of(watched)]


def spelled(watched: Watched, value: Value, name_of: Callable[[Value], str | None]) -> str:
    """A variable, or a view of one."""
    if _is_blank(watched.graph, value):
        device = torch.device("cpu") if value.buffer in watched.on_the_host else Code("device")
        return called("torch.empty", [value.shape], {"dtype": value.dtype, "device": device})
    if name := name_of(value):
        return name
    maker = watched.graph.makers.get(value)
    if maker is None or maker.writes:
        raise Mismatch("it makes a tensor outside torch's operators")
    return view_text(value, maker, lambda each: spelled(watched, each.value, name_of))


def draws(step: Step) -> bool:
    """Whether it draws random numbers."""
    if step.name == "attention":
        return bool(step.args[4])
    if FUSED_ATTENTION.match(step.name):
        return bool(arguments_of(step.func, step.args, step.kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(step.func, "tags", ())


def _is_blank(graph: Graph, value: Value) -> bool:
    """It holds nothing, and is made on the spot. Attention leaves its seed so without dropout."""
    maker = graph.makers.get(value)
    is_seed = maker and FUSED_ATTENTION.match(maker.name) and not value.dtype.is_floating_point
    return not value.elements or bool(is_seed and maker and not draws(maker))


def _part(watched: Watched, span: Span, last_read: dict[State, int]) -> Part:
    graph = watched.graph
    steps = [step for step in span.steps if any(view.elements for view in step.writes)]
    inputs = _inputs(graph, steps)
    outputs = _outputs(graph, steps, inputs, last_read)
    names = {view.value: f"x{at}" for at, view in enumerate(inputs)}
    parameters = list(names.values())

    def named(view: View) -> str:
        return names.setdefault(view.value, f"t{len(names) - len(inputs)}")

    def tensor(view: View) -> str:
        return spelled(watched, view.value, names.get)

    try:
        lines = [step_text(step, tensor, named) for step in steps]
        lines.append(f"return {listed([spelled(watched, each, names.get) for each in outputs])}")
    except Mismatch as why:
        return Part(span, inputs, outputs, "", (span.kind, str(why)), obstacle=str(why))
    body, is_cpu = "".join(f"    {line}\n" for line in lines), graph.device.type == "cpu"
    if is_cpu:
        body = body.replace('device="cpu"', "device=device")
    placed = [names[e.value] for e in inputs if is_cpu or e.buffer not in watched.on_the_host]
    if not placed:
        parameters.append("blank")
    if "device=device" in body:
        body = f"    device = {next(iter(placed), 'blank')}.device\n{body}"
    source = f"def reference({listed(parameters)}):\n{body}"
    forms = tuple((each.shape, each.value.strides, each.dtype) for each in inputs)
    masks = tuple(_digest(watched, each) for each in inputs if span.kind == "attention")
    return Part(span, inputs, outputs, source, (source, forms, masks), takes_blank=not placed)


def _digest(watched: Watched, view: View) -> bytes | None:
    """Layers that differ only in their mask do different work."""
    sample = watched.sample_of(view)
    is_mask = sample and sample.data is not None and len(view.shape) > 1
    return hashlib.sha256(sample.part(view.value)).digest() if sample and is_mask else None


def _lineage(graph: Graph, value: Value) -> list[Value]:
    """It, and each tensor that it is a view of."""
    found = [value]
    while (maker := graph.makers.get(found[-1])) and not maker.writes:
        found.append(next(e.value for e in maker.operands if e.buffer is value.buffer))
    return found


def _inputs(graph: Graph, steps: list[Step]) -> list[View]:
    """Views of one tensor come as the least tensor that holds them all, so that it counts once."""
    made: set[Buffer] = set()
    uses: dict[Value, list[View]] = defaultdict(list)  # by the whole tensor
    for step in steps:
        for view in (each for each in step.operands if each.buffer not in made):
            if _is_blank(graph, view.value):
                continue
            uses[_lineage(graph, view.value)[-1]].append(view)
        made |= {view.buffer for view in step.writes} - {view.buffer for view in step.operands}
    inputs = []
    for views in uses.values():
        first, *rest = (_lineage(graph, view.value) for view in views)
        shared = [value for value in first if all(value in each for each in rest)]
        while len(shared) > 1 and graph.makers[shared[0]].name in _SEEN_THROUGH:
            del shared[0]
        inputs.append(views[0].seen_as(shared[0]))
    return inputs


def _outputs(
    graph: Graph,
    steps: list[Step],
    inputs: list[View],
    last_read: dict[State, int],
) -> list[Value]:
    """What is read later. Also a result that nothing reads, since the model pays for it."""
    given = {view.buffer: view.value for view in inputs}
    outputs = []
    for step in steps:
        reads = {view: last_read.get((view.buffer, step), -1) for view in step.writes}
        kept = [e for e, at in reads.items() if at > steps[-1].index or e.buffer in given]
        for view in kept if max(reads.values()) >= 0 else kept or step.writes[:1]:
            if not _is_blank(graph, view.value):
                outputs.append(given.get(view.buffer) or _lineage(graph, view.value)[-1])
    return list(dict.fromkeys(outputs))
