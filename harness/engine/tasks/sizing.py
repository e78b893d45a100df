"""A task's work at one shape: what it declares, what is counted, or both."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from harness.core.work import Waste, Work
from harness.engine.graph.counting import Count
from harness.engine.placing import placed_on
from harness.engine.tasks.declared_work import declared_work
from harness.engine.tasks.least_work import Counted, counted_with_plans, plain_count
from harness.engine.tasks.task import OneNumber, Task
from harness.engine.tensors import Inputs, dtype_name, storage_bytes, tensors_in, torch_dtype
from harness.engine.tf32 import matmul_uses_tf32
from harness.system.errors import BadInput, explain

META = torch.device("meta")
# Declared work is doubted beyond this factor from the count.
_FAR = 1.5
# Without a GPU, a count on real data is tried only for inputs up to this size.
MOST_CPU_BYTES = 2**29
# Up to these it takes about a second, and is done even where an estimate could be had.
_CHEAP_BYTES, _CHEAP_FLOPS = 2**26, 1e9


class NeedsData(Exception):
    """The work can be counted only on real inputs, and no device was given for that."""


@dataclass(frozen=True)
class Rules:
    """How work is found."""

    has_tf32: bool = True
    counts: bool = True  # beside declared work too
    seed: int = 0
    # Where to count if meta tensors will not do. None raises NeedsData.
    device: torch.device | None = None
    timed: bool = False  # the task is going to run on that device anyway
    tries_data: bool = True  # where it is cheap, and meta tensors give an estimate or an error
    plans: bool = True  # a cheaper order is looked for


@dataclass(frozen=True)
class Sized:
    work: Work
    dtype: str
    source: str  # declared, counted or counted_on_data
    tensor_bytes: int = 0
    unit: str | None = None  # of work that was declared as one number
    warnings: tuple[str, ...] = ()
    count: Count | None = None  # of the reference, if it was recorded
    as_written: Work | None = None  # where `work` is that of a cheaper order
    waste: tuple[Waste, ...] = ()

    @property
    def steps(self) -> int:
        return self.count.steps if self.count else 0


def size_task(task: Task, shape: dict[str, Any], dtype: str | None, rules: Rules) -> Sized:
    """Returns the task's work. `dtype` is None for a task whose file fixes it."""
    if isinstance(task.work, OneNumber):
        return _with_one_number(task, task.work, shape, rules)
    inputs = _meta_inputs(task, shape, dtype, rules)
    if task.work is None:
        return _counted(task, shape, dtype, rules, inputs)[0]
    assert dtype
    declared = task.work(**shape, dtype=torch_dtype(dtype))
    work = declared_work(declared, dtype, rules.has_tf32 and matmul_uses_tf32())
    sized = Sized(work, dtype, "declared", storage_bytes(inputs))
    if inputs is None:
        return sized
    try:
        counted = _count(
            task, inputs, META, dataclasses.replace(rules, plans=rules.plans and rules.counts)
        )
    except Exception:  # the run will report it, if it is more than a need for real values
        return sized
    count = counted.written
    if not rules.counts:
        return dataclasses.replace(sized, tensor_bytes=count.tensor_bytes, count=count)
    # It may declare the work as it is written, or that of the cheapest order.
    far = [
        _far("bytes", work.bytes, each.bytes) + _far("matrix FLOPs", _matrix(work), _matrix(each))
        for each in (count.work, counted.least.work)
    ]
    warnings = () if count.doubts else min(far, key=len)
    least = counted.least.work
    work = dataclasses.replace(
        work,
        serial_products=count.work.serial_products,
        serial_steps=least.serial_steps,
        special_functions=least.special_functions,
    )
    sized = Sized(work, dtype, "declared", count.tensor_bytes, None, warnings, count)
    return _beside_declared(sized, counted)


def _beside_declared(sized: Sized, counted: Counted) -> Sized:
    """Adds what the count says against work that was declared, and so stands."""
    waste, warnings = counted.waste(sized.work), sized.warnings
    if cheaper := counted.cheaper_than(sized.work):
        waste = (Waste(cheaper, raises_floor=True), *(e for e in waste if not e.raises_floor))
        warnings += (f"The declared work gives the floor, though {cheaper}.",)
    return dataclasses.replace(sized, warnings=warnings, waste=waste)


def _counted(
    task: Task, shape: dict[str, Any], dtype: str | None, rules: Rules, inputs: Inputs | None
) -> tuple[Sized, Counted]:
    counted, source, warnings = None, "counted", list[str]()
    is_small = storage_bytes(inputs) <= MOST_CPU_BYTES
    try:
        counted = None if inputs is None else _count(task, inputs, META, rules)
    except BadInput:
        raise
    except Exception as error:
        # Real tensors tell whether it is the reference that is wrong.
        if not (is_about_meta(error) or rules.timed or (rules.tries_data and is_small)):
            raise
    needs_data = counted is None or counted.written.needs_data or counted.least.needs_data
    if counted is None or (needs_data and (rules.timed or _is_cheap(counted.written, rules))):
        if rules.device is None:
            raise NeedsData
        if not rules.timed and not is_small:
            raise BadInput(
                "its work depends on its data, and its inputs are too large to try on a CPU. "
                "Measure it on a GPU, or declare its work."
            )
        inputs = task.inputs(shape, dtype or "fp32", rules.device, rules.seed)
        counted, source = _count(task, inputs, rules.device, rules), "counted_on_data"
        warnings.append("The work depends on the data, so it was counted on a real run.")
    count, least = counted.written, counted.least
    warnings += [f"The work is an estimate: {doubt}." for doubt in least.doubts]
    work = dataclasses.replace(least.work, estimated=bool(warnings))
    if counted.is_too_large:
        warnings.append("The reference is too large to be searched whole for a cheaper order.")
    sized = Sized(
        work,
        dtype or dtype_of(inputs),
        source,
        count.tensor_bytes,
        "link_bytes" if work.link_bytes else None,
        tuple(warnings),
        count,
        None if least is count else count.work,
        counted.waste(work),
    )
    return sized, counted


def _is_cheap(count: Count, rules: Rules) -> bool:
    is_small = count.tensor_bytes <= _CHEAP_BYTES and count.work.flops <= _CHEAP_FLOPS
    return rules.tries_data and is_small


def _with_one_number(task: Task, declared: OneNumber, shape: dict[str, Any], rules: Rules) -> Sized:
    amount = declared_work({"bytes": declared.of(shape)}, "bf16", False).bytes  # checks it
    if declared.unit == "link_bytes":
        return Sized(Work(link_bytes=amount), "bf16", "declared", unit="link_bytes")
    needed = rules.counts or declared.unit is None
    beside, counted = _counted_beside(task, shape, rules, needed)
    written = beside.as_written or beside.work
    unit = declared.unit or _nearer_unit(amount, written)
    work = dataclasses.replace(written, estimated=beside.work.estimated) if rules.counts else Work()
    if unit == "bytes":
        warnings = _far("bytes", amount, work.bytes) if work.bytes else ()
        work = dataclasses.replace(beside.work if rules.counts else work, bytes=amount)
    else:
        warnings = _far("FLOPs", amount, _matrix(work) or work.flops) if work.flops else ()
        shares = {key: flops / _matrix(work) for key, flops in work.matrix_flops.items()}
        matrix = {key: amount * share for key, share in (shares or {beside.dtype: 1}).items()}
        work = dataclasses.replace(work, matrix_flops=matrix, vector_flops=0)
    warnings += beside.warnings
    sized = Sized(work, beside.dtype, "declared", beside.tensor_bytes, unit, warnings, beside.count)
    if unit == "bytes" and rules.counts and beside.as_written and counted:
        as_written = dataclasses.replace(beside.as_written, bytes=amount)
        return dataclasses.replace(sized, as_written=as_written, waste=counted.waste(work))
    return _beside_declared(sized, counted) if counted and rules.counts else sized


def _counted_beside(
    task: Task, shape: dict[str, Any], rules: Rules, needed: bool
) -> tuple[Sized, Counted | None]:
    """Counts beside a declared number. That number gives a floor, so a failure only warns."""
    dtype = "bf16"
    if not (needed or rules.timed):
        return Sized(Work(), dtype, "declared"), None
    try:
        inputs = _meta_inputs(task, shape, None, rules)
        dtype = dtype_of(inputs)
        if needed:
            return _counted(task, shape, None, rules, inputs)
    except NeedsData:
        raise
    except Exception as error:
        if rules.timed and isinstance(error, BadInput):
            raise
        cause = explain(error, 300).removeprefix("BadInput: ").partition("\n")[0]
        warning = f"Only the declared peak applies, since the work could not be counted: {cause}"
        return Sized(Work(estimated=True), dtype, "declared", warnings=(warning,)), None
    return Sized(Work(), dtype, "declared"), None


def _nearer_unit(amount: float, counted: Work) -> str:
    if not (counted.bytes and counted.flops):
        return "bytes" if counted.bytes else "flops"
    nearer = abs(math.log(amount / counted.bytes)) < abs(math.log(amount / counted.flops))
    return "bytes" if nearer else "flops"


def _count(task: Task, inputs: Inputs, device: torch.device, rules: Rules) -> Counted:
    counted = _as_written(task, inputs, device, rules)
    return counted_with_plans(counted, task, inputs, device) if rules.plans else counted


def _as_written(task: Task, inputs: Inputs, device: torch.device, rules: Rules) -> Counted:
    with placed_on(device):
        try:
            return plain_count(task, inputs, rules.has_tf32)
        except Exception as error:
            if device.type == "cpu" and "active drivers" in str(error):
                said = "its reference launches a Triton kernel, which takes a GPU."
                raise BadInput(said) from error
            if device == META:
                raise
            cause = explain(error, 200).partition("\n")[0]
        # This raises too if the fault is the reference's own.
        held = storage_bytes([inputs, task.reference(*inputs)])
    doubt = f"only its inputs and outputs are counted, since recording it failed ({cause})"
    count = Count(Work(bytes=held, estimated=True), held, (doubt,), False, 0)
    return Counted(count, count)


def _meta_inputs(
    task: Task, shape: dict[str, Any], dtype: str | None, rules: Rules
) -> Inputs | None:
    """Returns the inputs on meta, or None if making them needs real values."""
    try:
        return task.inputs(shape, dtype or "fp32", META, rules.seed)
    except (RuntimeError, TypeError) as error:
        if "overflow" in str(error).lower():
            raise BadInput(f"the inputs at {shape} cannot fit in any memory.") from error
        if is_about_meta(error):
            return None
        raise


def is_about_meta(error: Exception) -> bool:
    said = str(error).lower()
    return isinstance(error, NotImplementedError) or "meta" in said or "driver" in said


def dtype_of(inputs: Inputs | None) -> str:
    """Returns the dtype of the largest input which has a peak."""
    typed = [each for each in tensors_in(inputs) if dtype_name(each.dtype)]
    return (dtype_name(max(typed, key=torch.numel).dtype) if typed else None) or "bf16"


def _matrix(work: Work) -> float:
    return sum(work.matrix_flops.values())


def _far(what: str, declared: float, counted: float) -> tuple[str, ...]:
    if declared / _FAR <= counted <= declared * _FAR:
        return ()
    return (f"The task declares {declared:.3g} {what}, but {counted:.3g} were counted.",)
