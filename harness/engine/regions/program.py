"""Writes a model's whole pass as calls of its regions, for any kernels to be put in their place."""

from typing import Any

from harness.engine.graph.codegen.function import Variables
from harness.engine.graph.codegen.text import listed, literal
from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Graph, Value, View
from harness.engine.internals import tree_leaves
from harness.engine.regions.parts import Part
from harness.engine.regions.task_files import contest_of
from harness.engine.regions.values import exactly, maker_text, makers_for
from harness.engine.regions.watching import Watched
from harness.engine.tensors import Inputs, data_in, models_in, named_weights

_MOST_READS, _MOST_COMPARED, _MOST_HELD_BYTES = 8, 4096, 2**19
_IN_PYTHON = "it works on its data in Python"
_FILE = '''\
"""A model's pass as calls of its regions. It holds for the sizes and settings that it checks."""

import operator

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# The sizes, strides and dtypes of the tensors, and the other arguments, that it was recorded with.
INPUTS = {inputs}
SETTINGS = {settings!r}
WEIGHTS = {{
{weights}}}
NO_GRAPH = {no_graph!r}  # why it cannot be a CUDA graph, if it cannot


def laid_out(tensor, shape, strides, dtype):
    """Later regions were timed on these strides."""
    if list(tensor.shape) != shape or tensor.dtype != dtype:
        raise ValueError(f"expected {{shape}} {{dtype}}, not {{[*tensor.shape]}} {{tensor.dtype}}")
    if all(size == 1 or a == b for size, a, b in zip(shape, tensor.stride(), strides)):
        return tensor.as_strided(shape, strides)
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def written(target, result):
    """For a kernel that returns a new tensor where the model writes in place."""
    if result.data_ptr() != target.data_ptr():
        target.copy_(result)


def captured(forward, fixed):
    """A function that replays `forward(fixed)` as a CUDA graph, and gives its outputs."""
    if not all(each.is_cuda for each in fixed):
        raise ValueError("a CUDA graph needs every input on the GPU")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward(fixed)
        # A kernel on another stream escapes the capture. On zeros, it cannot be right by luck.
        for each in fixed:
            each.zero_()
    with torch.cuda.graph(graph, stream=stream):
        outputs = forward(fixed)

    def replay():
        graph.replay()
        return outputs

    return replay


class Graphed:
    """A graph's addresses are fixed, so the inputs are copied in and the outputs out."""

    def __init__(self, forward):
        self.forward, self.fixed, self.replay = forward, None, None

    def __call__(self, x):
        if self.replay is None:
            self.fixed = [e.new_empty_strided(e.shape, e.stride()).copy_(e) for e in x]
            self.replay = captured(self.forward, self.fixed)
        for target, each in zip(self.fixed, x):
            target.copy_(each)
        return tree_map_only(torch.Tensor, torch.clone, self.replay())

{makers}
def bind(model, kernels, graph=False):
    """`kernels` has a function for each region. The model is used, and not changed."""
    if graph and NO_GRAPH:
        raise ValueError(NO_GRAPH)
    found = [operator.attrgetter(name)(model).detach() for name in WEIGHTS]
    w = [laid_out(tensor, *form) for tensor, form in zip(found, WEIGHTS.values())]
    device = {device}
    with torch.device(device):
        held = [{held}]

    def forward(x):
{lines}
    step = Graphed(forward) if graph else forward

    @torch.no_grad()
    def run(*inputs):
        leaves = tree_leaves(inputs)
        tensors = [each for each in leaves if torch.is_tensor(each)]
        settings = [each for each in leaves if isinstance(each, (int, float, str))]
        if len(tensors) != len(INPUTS) or settings != SETTINGS:
            raise ValueError("these are not the arguments that the model was ranked with")
        return step([laid_out(tensor, *form) for tensor, form in zip(tensors, INPUTS)])

    return run
'''


def program_of(watched: Watched, inputs: Inputs, regions: dict[str, list[Part]]) -> str:
    """Raises Mismatch if the steps hold only for the values that they were recorded with."""
    graph, models = watched.graph, models_in(inputs)
    if graph.obstacle:
        raise Mismatch(graph.obstacle)
    if len(models) > 1 or (models and inputs[0] is not models[0]):
        raise Mismatch("it has another module than its first input")
    if any(place.is_backward for place in watched.places.values()) and not graph.forward_steps:
        raise Mismatch("it calls backward(), whose gradients are no outputs")
    if any(step.sized_by_data and not step.writes[0].constant for step in graph.steps):
        raise Mismatch("the sizes of its tensors depend on its data")
    count = len(data_in(inputs))
    given, names = graph.inputs[:count], dict[Value, str]()
    weights: dict[Value, str] = {}
    for value, path in zip(graph.inputs[count:], named_weights(inputs), strict=True):
        weights.setdefault(value, path)
    held = [value for value in graph.tensors if value not in graph.inputs and value.elements]
    for stem, values in (("held", held), ("w", list(weights)), ("x", given)):
        names |= {value: f"{stem}[{at}]" for at, value in enumerate(values)}
    makers = [_held_text(watched, value) for value in held]
    calls = sorted(
        ((name, part) for name, own in regions.items() for part in own),
        key=lambda each: each[1].position,
    )
    lines = _Lines(watched, names, regions).of(calls)
    on_the_gpu = 'torch.device("cuda")' if graph.device.type == "cuda" else 'torch.device("cpu")'
    return _FILE.format(
        inputs=f"[{', '.join(map(_form, given))}]",
        settings=[each for each in tree_leaves(inputs) if isinstance(each, int | float | str)],
        weights="".join(f"    {path!r}: {_form(value)},\n" for value, path in weights.items()),
        no_graph=_why_no_graph(graph),
        makers=makers_for(makers),
        device="w[0].device" if weights else on_the_gpu,
        held=", ".join(makers),
        lines="".join(f"        {line}\n" for line in lines),
    )


def _why_no_graph(graph: Graph) -> str:
    if graph.waits_for_data:
        return "the pass reads values from the GPU in Python"
    if any(value.buffer.writer for value in graph.inputs):
        return "the pass writes to its inputs or to the model's buffers"
    return ""


def _form(value: Value) -> str:
    return literal([value.shape, value.strides, value.dtype])


def _held_text(watched: Watched, value: Value) -> str:
    if value.buffer.bytes > _MOST_HELD_BYTES or not value.buffer.constant:
        raise Mismatch("it uses a tensor that is neither an input nor a weight")
    return maker_text(value, exactly(watched.graph.tensors[value]))


class _Lines:
    def __init__(
        self, watched: Watched, names: dict[Value, str], regions: dict[str, list[Part]]
    ) -> None:
        self._graph, self._regions = watched.graph, regions
        self._variables = Variables(watched.graph, watched.on_the_host)
        self._names = self._variables.names = names
        self._lines: list[str] = []
        self._last_use: dict[str, int] = {}  # of each temporary, by line

    def of(self, calls: list[tuple[str, Part]]) -> list[str]:
        reads = [view for view in self._graph.host_reads if not view.constant]
        are_flags = all(
            e.elements <= _MOST_COMPARED and not e.dtype.is_floating_point for e in reads
        )
        if len(reads) > _MOST_READS or not are_flags:
            raise Mismatch(_IN_PYTHON)
        self._require_same([view for view in reads if view.source is None])
        for name, part in calls:
            start = len(self._lines)
            self._call(name, part)
            if contest := contest_of(part, self._regions):  # the kernels say which cut was kept
                is_kept = f"if {contest!r} {'not in' if part.is_split else 'in'} kernels: "
                self._lines[start:] = [is_kept + line for line in self._lines[start:]]
            self._require_same([view for view in reads if view.source in part.span.steps])
        self._lines.append(f"return {self._answer(self._graph.answer)}")
        lines = []
        for at, line in enumerate(self._lines[:-1]):
            done = [name for name, last in self._last_use.items() if last == at]
            lines += [line, " = ".join([*done, "None"])] if done else [line]
        return [*lines, self._lines[-1]]

    def _tensor(self, value: Value) -> str:
        text, used = self._variables.text(value), self._variables.used
        self._last_use |= {name: len(self._lines) for name in used if name in self._last_use}
        used.clear()
        return text

    def _call(self, name: str, part: Part) -> None:
        if part.obstacle:
            raise Mismatch(part.obstacle)
        operands = [self._tensor(each.value) for each in part.inputs]
        if part.takes_blank:
            operands.append("torch.empty(0, device=device)")
        self._lines.append(f"r = tree_leaves(kernels[{name!r}]({listed(operands)}))")
        for at, value in enumerate(part.outputs):
            if any(value == each.value for each in part.inputs):
                self._lines.append(f"written({self._tensor(value)}, r[{at}])")
                continue
            own = self._names.setdefault(value, f"t{len(self._last_use)}")
            self._last_use[own] = len(self._lines)
            self._lines.append(f"{own} = laid_out(r[{at}], {_form(value)[1:-1]})")

    def _require_same(self, reads: list[View]) -> None:
        """What Python made of these values is in the steps as a fact."""
        for view in reads:
            try:
                values = literal(evaluate(self._graph, view).tolist())
            except Unknown:
                raise Mismatch(_IN_PYTHON) from None
            self._lines.append(f"if {self._tensor(view.value)}.tolist() != {values}:")
            self._lines[-1] += ' raise ValueError("these inputs take another path in the model")'

    def _answer(self, answer: Any) -> str:
        """Any kind of dict or tuple becomes a plain one, and an object such as a cache None."""
        if isinstance(answer, View):
            return self._tensor(answer.value)
        if isinstance(answer, dict):
            return f"{{{', '.join(f'{k!r}: {self._answer(v)}' for k, v in answer.items())}}}"
        if isinstance(answer, list | tuple):
            parts = "".join(f"{self._answer(each)}, " for each in answer)
            return f"[{parts}]" if isinstance(answer, list) else f"({parts})"
        return literal(answer) if isinstance(answer, int | float | str) else "None"
