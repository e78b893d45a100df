"""Gives a Spec its gate's reference time, before anything is measured."""

import dataclasses
from collections.abc import Callable

from harness.analysis.gates.choosing import chosen, time_of_run
from harness.analysis.gates.tables import read_table
from harness.core.point import Point
from harness.core.request import Gate
from harness.core.run import Run
from harness.core.spec import GateTime, Spec
from harness.system.errors import BadInput

# From an id to that run, or to the points of that sweep.
FindRuns = Callable[[str], list[Run]]


def with_gate_time(spec: Spec, point: Point, device: str, timer: str, find: FindRuns) -> Spec:
    """Returns the Spec with its gate's reference time.

    A replay keeps the time that it had, even if the table has changed or gone.
    """
    gate, stored = spec.request.gate, point.stored
    if gate.reference_us:
        return dataclasses.replace(spec, gate_time=GateTime(gate.reference_us, "gate.reference_us"))
    if gate.run is None and gate.table is None:
        return spec
    if stored and stored.gate_time and (stored.request.gate, stored.shape) == (gate, spec.shape):
        times = [stored.gate_time]
    else:
        times = list(point.gate_times) or times_of(gate, find)
    time = chosen(times, spec, device, timer, source_of(gate))
    warnings = spec.warnings
    if unsaid := [key for key in ("device", "dtype", "timer") if getattr(time, key) is None]:
        warnings += (f"The gate's table names no {' or '.join(unsaid)}, so this run's is assumed.",)
    if unsized := [dim for dim in spec.shape if dim.lower() not in time.shape]:
        warnings += (f"The gate's table gives no {', '.join(unsized)}, so this run's is assumed.",)
    if gate.step and not time.step:
        warnings += (f"gate.step={gate.step} chose nothing: {source_of(gate)} has no steps.",)
    return dataclasses.replace(spec, gate_time=time, warnings=warnings)


def source_of(gate: Gate) -> str:
    return f"gate.run={gate.run}" if gate.table is None else f"the table {gate.table}"


def times_of(gate: Gate, find: FindRuns) -> list[GateTime]:
    if gate.table is not None:
        return read_table(gate.table)
    runs = find(gate.run or "")
    if not (times := list(filter(None, map(time_of_run, runs)))):
        raise BadInput(f"run {gate.run} has no time to gate against.")
    return times
