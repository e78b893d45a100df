"""Counts a task's work by watching its reference run, on meta tensors or on real ones."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.core.work import Work
from harness.engine.graph.attention import apply_masks
from harness.engine.graph.recording import Recorder
from harness.engine.graph.steps import Buffer, Step, View
from harness.engine.tensors import Inputs, storage_bytes, tensors_in


@dataclass(frozen=True)
class Count:
    work: Work
    tensor_bytes: int  # what the inputs and outputs occupy
    doubts: tuple[str, ...]  # why the work is an estimate
    needs_data: bool  # real inputs would give a better count


def count_work(
    reference: Callable[..., Any], inputs: Inputs, has_tf32: bool, backward: bool = False
) -> Count:
    """Only what the answer, or a change to an input, depends on is counted.

    With `backward`, the forward pass that comes first has no FLOPs.
    """
    recorder = Recorder(inputs, has_tf32)
    with recorder.recording(whole_calls=not backward):
        answer = reference(*inputs)
    for step in recorder.steps[: recorder.forward_steps if backward else 0]:
        step.matrix_flops = step.vector_flops = 0
    apply_masks(recorder.steps)
    outputs = [recorder.view_of(tensor) for tensor in tensors_in(answer)]
    demand, written = _Regions(), _Regions()
    for view in outputs:
        # Returning an input, or a view of one, moves nothing.
        if not view.buffer.is_input:
            demand.add(view, view.bytes)
            written.add(view, view.bytes)
    live = _live_steps(recorder.steps, demand, written)
    doubts = [step.doubt for step, _ in live if step.doubt]
    names = {step.name for step, _ in live}
    if backward and {"_softmax_backward_data", "bmm"} <= names:
        doubts.append("in attention's gradient, every score is counted, masked or not")
    read = demand.total(inputs_only=True)
    # What such a kernel fills looks as if it had been allocated and never written.
    if not read and any("empty" in step.name for step, _ in live):
        read = storage_bytes(inputs)
        doubts.append("the reference works outside torch's operators, so no FLOPs are counted")
    matrix: dict[str, float] = defaultdict(float)
    for step, _ in live:
        if step.matrix_flops:
            matrix[step.precision] += step.matrix_flops
    wide = any(view.buffer.precision == "fp64" for view in outputs)
    work = Work(
        matrix_flops={precision: round(flops) for precision, flops in matrix.items()},
        vector_flops=round(sum(step.vector_flops * share for step, share in live)),
        vector_precision="fp64" if wide else "fp32",
        bytes=round(read + written.total()),
        estimated=bool(doubts),
    )
    needs_data = any(step.needs_data for step, _ in live)
    return Count(work, storage_bytes([inputs, answer]), tuple(dict.fromkeys(doubts)), needs_data)


def operator_bytes(call: Callable[[], Any], inputs: Inputs) -> int:
    """What the call's operators read and write, if each goes to memory for all of it."""
    recorder = Recorder(inputs, has_tf32=False)
    with recorder.recording(whole_calls=False):
        call()
    steps = [step for step in recorder.steps if "empty" not in step.name]
    read = sum(view.bytes * view.share for step in steps for view in _distinct(step.reads))
    return round(
        read + sum(view.bytes * step.write_share for step in steps for view in step.writes)
    )


def _distinct(views: list[View]) -> list[View]:
    return list({(view.buffer, view.region): view for view in views}.values())


class _Regions:
    """The bytes of each buffer that are touched. A region that is touched twice counts once."""

    def __init__(self) -> None:
        self._bytes: dict[Buffer, dict[object, float]] = defaultdict(dict)

    def add(self, view: View, amount: float, key: object = None) -> None:
        regions, key = self._bytes[view.buffer], key or view.region
        regions[key] = max(amount, regions.get(key, 0))

    def of(self, buffer: Buffer) -> float:
        return min(buffer.bytes, sum(self._bytes.get(buffer, {}).values()))

    def total(self, inputs_only: bool = False) -> float:
        return sum(self.of(each) for each in self._bytes if each.is_input or not inputs_only)


def _live_steps(steps: list[Step], demand: _Regions, written: _Regions) -> list[tuple[Step, float]]:
    """Walks back from the answer. With each step comes the share of its output that is used.

    So `table.float()[rows]` reads those rows, as a kernel would, and not the whole table.
    """
    live = []
    for step in reversed(steps):
        share = 0.0
        for view in step.writes:
            if view.buffer.is_input:
                written.add(
                    view, view.bytes * step.write_share, step if step.write_share < 1 else None
                )
            used = view.bytes if view.buffer.is_input else demand.of(view.buffer)
            share = max(share, min(1, used / view.bytes) if view.bytes else 0)
        if not share:
            continue
        share = share if step.elementwise else 1
        live.append((step, share))
        for view in step.reads:
            # A broadcast operand is needed about as long as any of the output is.
            part = view.share * (share if view.elements == step.writes[0].elements else 1)
            demand.add(view, view.bytes * part, step if view.share < 1 else None)
    return live
