"""Finds the inputs whose values a reference never looks at."""

import functools

from harness.engine.checking.reference import parts_of
from harness.engine.graph.recording import record
from harness.engine.internals import storage_id
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, data_in


def unread_inputs(task: Task, inputs: Inputs) -> set[int]:
    """Returns the positions of the input tensors whose values the reference never reads.

    A model's weights are not counted. The set is empty if the reads cannot be seen.
    """
    read = set()
    for part in parts_of(task, inputs):
        try:
            graph = record(functools.partial(task.reference, *part.inputs), inputs, False)
        except Exception:
            return set()
        if graph.obstacle:
            return set()
        views = [view for step in graph.steps for view in step.reads]
        buffers = {view.buffer for view in (*views, *graph.outputs, *graph.host_reads)}
        read |= {
            storage_id(each) for value, each in graph.tensors.items() if value.buffer in buffers
        }
        # A slice may be a copy, which hides where it came from.
        if not {*map(storage_id, data_in(part.inputs))} <= {*map(storage_id, data_in(inputs))}:
            return set()
    return {index for index, each in enumerate(data_in(inputs)) if storage_id(each) not in read}
