"""A match in a captured graph, as nodes that one call can stand for."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph as Nodes
from torch.fx import GraphModule, Node

from harness.engine.graph.codegen.function import draws
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Step, Value, in_order, lineage
from harness.engine.internals import arguments_with_defaults
from harness.engine.swapping.captured import Captured, example_of, line_of
from harness.engine.swapping.matching import Match


class Site:
    """The nodes that run a match's steps. Raises Mismatch if they cannot be taken out as one."""

    def __init__(self, captured: Captured, match: Match) -> None:
        self._captured, self.match = captured, match
        self._order = {node: at for at, node in enumerate(captured.nodes)}
        owners = {captured.owners[step] for step in match.steps.values()}
        items = {user for node in owners for user in node.users if _is_item(user, node)}
        self._writers = sorted(owners | items, key=self._order.__getitem__)
        self.steps = in_order(step for node in owners for step in captured.steps[node])
        self._made = {view.buffer for step in self.steps for view in step.writes}
        self._nodes = self._with_views()
        self._require_pure()
        self._require_undisturbed()
        self.modes, self.line = captured.modes[self._writers[0]], line_of(self._writers[-1])
        self.outputs = self._outputs()

    @property
    def inputs(self) -> list[Node]:
        """The nodes that it reads: first the tensors, then the sizes."""
        read = dict.fromkeys(each for node in self._nodes for each in node.all_input_nodes)
        given = [each for each in read if each not in self._nodes]
        return sorted(given, key=lambda node: not isinstance(example_of(node), Tensor))

    @property
    def claimed(self) -> set[Node]:
        """The nodes with steps that replacing it removes or moves."""
        return {*self._writers, *(node for node in self._waiting() if self._captured.steps[node])}

    @property
    def is_overwritten(self) -> bool:
        """Whether the graph later writes to what it reads or makes."""
        views = (view for step in self.steps for view in (*step.operands, *step.writes))
        last = self.steps[-1].index
        return any(view.buffer.writer and view.buffer.writer.index > last for view in views)

    def original(self) -> GraphModule:
        """Returns its nodes as a function from its inputs to a list of its outputs."""
        nodes = Nodes()
        copies = {node: nodes.placeholder(f"x{at}") for at, node in enumerate(self.inputs)}
        for at, node in enumerate(self._nodes):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = nodes.create_node(node.op, node.target, args, kwargs, f"t{at}")
        nodes.output([copies[same[0]] for same in self.outputs.values()])
        return GraphModule(torch.nn.Module(), nodes)

    def replace(self, function: Callable[..., Any]) -> None:
        """Puts one call of the function in the place of its nodes."""
        last, inputs, waiting = self._writers[-1], self.inputs, self._waiting()
        nodes = last.graph
        with nodes.inserting_before(last.next):
            call = nodes.call_function(function, tuple(inputs))
            results = [
                nodes.call_function(operator.getitem, (call, at)) for at in range(len(self.outputs))
            ]
        for node in (call, *results):
            node.meta = {key: each for key, each in last.meta.items() if key != "example_value"}
        for result, same in zip(results, self.outputs.values(), strict=True):
            result.meta["example_value"] = example_of(same[0])
            for node in same:
                node.replace_all_uses_with(result, lambda user: user not in self._writers)
        for node in reversed(waiting):
            results[-1].append(node)
        dead = [each for each in self._nodes if each not in self._writers]
        for node in self._writers:
            node.args, node.kwargs = (), {}
        for node in (*reversed(dead), *self._writers):
            if not node.users:
                nodes.erase_node(node)

    def _with_views(self) -> list[Node]:
        """Returns the writers, and the nodes that take views for them of inputs and results."""
        captured, matched = self._captured, self.match.steps.values()
        given = {
            e for view in self.match.inputs.values() for e in lineage(captured.graph, view.value)
        }
        read = {view.buffer for step in matched for view in step.operands} | self._made
        nodes, pending = set(self._writers), list(self._writers)
        while pending:
            for node in pending.pop().all_input_nodes:
                views, example = captured.views[node], example_of(node)
                is_view = bool(views) and views[0].buffer in read
                is_view = is_view and (views[0].value not in given or self._is_idle(node))
                can_be_given = isinstance(example, Tensor | torch.SymInt | int)
                if node in nodes or (can_be_given and not is_view):
                    continue
                if node in captured.opaque or captured.steps[node]:
                    if not can_be_given:
                        raise Mismatch(f"it reads {node.name}, which is no tensor and no size")
                    continue
                nodes.add(node)
                pending.append(node)
        return sorted(nodes, key=self._order.__getitem__)

    def _is_idle(self, node: Node) -> bool:
        """Returns whether it gives back its operand, as a cast to the same dtype does."""
        views = self._captured.views
        operands = (e for e in node.all_input_nodes if isinstance(example_of(e), Tensor))
        return any(views[node][0].value == view.value for each in operands for view in views[each])

    def _require_pure(self) -> None:
        if any(map(draws, self.steps)):
            raise Mismatch("it draws random numbers, so no kernel can be checked")
        own = set(self.steps)
        for step in self.steps:
            makers = (self._captured.graph.makers.get(self._base(e.value)) for e in step.writes)
            if not own.issuperset(makers) or _keeps_statistics(step):
                raise Mismatch(f"its {step.name} writes to a tensor that it is given")

    def _require_undisturbed(self) -> None:
        """Raises Mismatch if its steps could give another result when they run all at once."""
        captured, own = self._captured, set(self.steps)
        for node in self._between():
            is_call = node.op.startswith("call_")
            if (is_call and node in captured.opaque) or any(
                map(_is_in_place, captured.steps[node])
            ):
                raise Mismatch(f"{line_of(node)} runs in the middle of it, and may change its data")
        last_writes = {view.buffer: step.index for step in self.steps for view in step.writes}
        for buffer, index in last_writes.items():
            for step in captured.graph.readers[buffer]:
                if step not in own and step.index < index:
                    raise Mismatch(f"{line_of(captured.owners[step])} reads a step's result in it")
        if early := set(self._waiting()).intersection(self.inputs):
            raise Mismatch(f"{line_of(early.pop())} runs in the middle of it")

    def _outputs(self) -> dict[Value, list[Node]]:
        """Returns each result that other nodes read, with the writers that have it as a value."""
        outputs: dict[Value, list[Node]] = {}
        for node in filter(self._is_read_outside, self._writers):
            if not isinstance(example_of(node), Tensor):
                raise Mismatch(f"the results of {line_of(node)} are used as a whole")
            outputs.setdefault(self._captured.views[node][0].value, []).append(node)
        if len({value.buffer for value in outputs} & self._made) < max(1, len(outputs)):
            raise Mismatch("its results share their memory" if outputs else "nothing reads it")
        return outputs

    def _is_read_outside(self, node: Node) -> bool:
        users = (each for each in node.users if each not in self._writers)
        return any(each not in self._nodes or self._is_read_outside(each) for each in users)

    def _between(self) -> list[Node]:
        """Returns the other nodes from its first writer to its last, as the graph is now."""
        nodes, node = [], self._writers[0]
        while node is not self._writers[-1]:
            nodes += [] if node in self._writers else [node]
            node = node.next
        return nodes

    def _waiting(self) -> list[Node]:
        """Returns those of the nodes between its writers that need one of its results."""
        waiting: list[Node] = []
        for node in self._between():
            if any(each in self._writers or each in waiting for each in node.all_input_nodes):
                waiting.append(node)
        return waiting

    def _base(self, value: Value) -> Value:
        return lineage(self._captured.graph, value)[-1]


def _is_item(user: Node, node: Node) -> bool:
    return user.target is operator.getitem and isinstance(example_of(node), list | tuple)


def _is_in_place(step: Step) -> bool:
    read = {view.buffer for view in step.operands}
    return any(view.buffer in read for view in step.writes) or _keeps_statistics(step)


def _keeps_statistics(step: Step) -> bool:
    """Returns whether it updates running statistics, which its schema does not declare."""
    given = (
        arguments_with_defaults(step.func, step.args, step.kwargs) if "norm" in step.name else {}
    )
    return bool(given.get("training") and given.get("running_mean"))
