"""Ranks a profiler's trace: chooses where its floors come from, and hands its regions on."""

import dataclasses
from pathlib import PurePath

from harness.core.datasheets import datasheets, describes
from harness.core.device import DeviceInfo
from harness.core.events import Event, ModelCut, ModelTimed, RegionTimed, TraceRead
from harness.core.jobs import ReadTrace
from harness.core.regions import ModelTime, RegionFile
from harness.core.request import Hardware, Request, TaskRequest
from harness.core.spec import Sources, Spec
from harness.core.work import Work
from harness.runner.pools import DevicePool
from harness.system.errors import BadInput
from harness.system.observer import Observer

_NO_GPU = (
    "The trace has no GPU kernels, so its times are the CPU's. For a GPU's, record it with "
    "ProfilerActivity.CUDA too."
)


def trace_events(
    pool: DevicePool, request: Request, observer: Observer
) -> tuple[list[Event], dict[str, str]]:
    """Returns the events that a model's survey would give, and the tags of the ranking."""
    asked = request.task
    if asked != TaskRequest(asked.name, asked.path, allow_tf32=asked.allow_tf32):
        raise BadInput("a trace takes no task settings but task.path and task.allow_tf32.")
    assert asked.path
    environment = pool.environment_for(request.env, observer)
    read = environment.run(ReadTrace(asked.path), observer, request.timeout_s).one(TraceRead)
    here = pool.platform_for(request.env, request.hardware, observer).device
    card = next((e for e in datasheets().values() if describes(e, read.card or "")), None)
    hardware, said = _hardware(request.hardware, read.card, card, here)
    regions = tuple(_placed(each, card, hardware is not None) for each in read.regions)
    task = dataclasses.replace(asked, name=PurePath(asked.path).name)
    request = dataclasses.replace(request, task=task, hardware=hardware or request.hardware)
    warnings = (*filter(None, [said]), *read.warnings)
    spec = Spec(request, Sources("", {}), "", {}, Work(), warnings=warnings)
    whole = ModelTime("eager", read.span_us, None if read.card is None else read.busy_us)
    events: list[Event] = [ModelCut(spec, regions, asked.allow_tf32), ModelTimed(whole)]
    for region in (each.region for each in regions):
        assert region.traced
        events.append(RegionTimed(region.name, region.traced.time_us / region.calls))
    place = "a CPU" if read.card is None else read.card or "an unnamed GPU"
    tags = {"trace.device": place, "trace.steps": str(read.steps)}
    is_elsewhere = request.hardware.name != "cpu" if read.card is None else bool(said)
    return events, tags | ({"trace.elsewhere": "true"} if is_elsewhere else {})


def _hardware(
    asked: Hardware, name: str | None, card: Hardware | None, here: DeviceInfo
) -> tuple[Hardware | None, str]:
    """Returns the hardware to measure or project on, if there is any, and a warning.

    `name` is the driver's for the trace's GPU, and `card` is its datasheet.
    """
    is_free = asked.name == "auto" and not asked.is_datasheet
    if name is None:
        return Hardware("cpu") if is_free else asked, _NO_GPU
    if is_free and here.kind == "cpu":
        if card:
            return card, ""
        return None, (
            f"No datasheet is known for the trace's GPU ({name or 'it has no name'}), so there are "
            "no floors. Name one with hardware=NAME."
        )
    is_same = describes(asked, name) if asked.is_datasheet else here.name == name
    if is_same or not name:
        return asked, ""
    other = asked.name if asked.is_datasheet else here.name
    return asked, f"The trace's times are from {name}, and the other figures are for {other}."


def _placed(file: RegionFile, card: Hardware | None, has_floors: bool) -> RegionFile:
    region = file.region
    assert region.traced
    traced = dataclasses.replace(region.traced, card=card.name if card else "")
    why = region.why_no_task or ("" if has_floors else "no datasheet is known for its GPU")
    region = dataclasses.replace(region, traced=traced, why_no_task=why)
    return dataclasses.replace(file, region=region)
