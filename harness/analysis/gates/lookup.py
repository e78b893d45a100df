"""Gives a Spec its gate's reference time, before anything is measured."""

import dataclasses

from harness.analysis.gates.choosing import chosen, time_of_run
from harness.analysis.gates.tables import read_table
from harness.core.device import DeviceInfo
from harness.core.gate import GateTime
from harness.core.point import Point
from harness.core.request import Gate
from harness.core.spec import Spec
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.tracking.finding import find_run


def with_gate_time(spec: Spec, point: Point, device: DeviceInfo, observer: Observer) -> Spec:
    """A replay keeps the time that it had, even if the table has changed or gone."""
    gate, timer, stored = spec.request.gate, spec.request.timer.name, point.stored
    if gate.reference_us:
        return dataclasses.replace(spec, gate_time=GateTime(gate.reference_us, "gate.reference_us"))
    if gate.run is None and gate.table is None:
        return spec
    if stored and stored.gate_time and (stored.request.gate, stored.shape) == (gate, spec.shape):
        times = [stored.gate_time]
    else:
        times = list(point.gate_times) or times_of(gate, observer)
    if device.kind == "cpu" and timer in ("trace", "events"):
        timer = "wall"
    time = chosen(times, spec, device.name, timer, source_of(gate))
    warnings = spec.warnings
    if unsaid := [key for key in ("device", "dtype", "timer") if getattr(time, key) is None]:
        warnings += (f"The gate's table names no {' or '.join(unsaid)}, so this run's is assumed.",)
    return dataclasses.replace(spec, gate_time=time, warnings=warnings)


def source_of(gate: Gate) -> str:
    return f"gate.run={gate.run}" if gate.table is None else f"the table {gate.table}"


def times_of(gate: Gate, observer: Observer) -> list[GateTime]:
    if gate.table is not None:
        return read_table(gate.table)
    records, run = find_run(gate.run or "", observer.warn)
    runs = records.points(run) if run.is_sweep else [run]
    if not (times := list(filter(None, map(time_of_run, runs)))):
        raise BadInput(f"run {run.run_id} has no time to gate against.")
    return times
