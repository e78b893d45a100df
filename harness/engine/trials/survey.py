"""Records a model, writes its regions, and finds out roughly what each costs."""

import contextlib
import dataclasses
import functools
import gc
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from harness.core.events import Activity, ModelCut, ModelTimed, RegionTimed, Sink
from harness.core.regions import ModelTime, RegionFile
from harness.core.request import MODEL_TASKS, Request
from harness.core.spec import Spec
from harness.core.work import Work
from harness.engine.graph.obstacles import Cause, Mismatch
from harness.engine.placing import placed_on
from harness.engine.regions.parts import parts_of
from harness.engine.regions.sharing import Budget
from harness.engine.regions.task_files import named, region_file, whole_file
from harness.engine.regions.watching import Watched
from harness.engine.tasks.describing import as_asked
from harness.engine.tasks.loading import load_task, sources_of, tasks_of
from harness.engine.tasks.models import LEFT_OUT, file_of
from harness.engine.tasks.sizing import META, MOST_CPU_BYTES, Rules, dtype_of, is_about_meta
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, map_tensors, storage_bytes, tensors_in
from harness.engine.tf32 import convolution_uses_tf32, matmul_uses_tf32
from harness.engine.timing.devices import Device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import create_timer
from harness.engine.trials.settings import applied
from harness.engine.trials.whole import BRIEF_TIMING, time_compiled, time_whole
from harness.system.errors import BadInput, explain

_WEIGHTS_SHARE = 0.6  # of the device's memory. The rest is for activations and caches
_OUR_FILES = [file_of(name) for name in MODEL_TASKS]
_NOT_THE_MODELS = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])

OwnCalls = dict[str, Callable[[], Any]]  # a model's own kernels, by region


def survey_task(
    request: Request, cache: Path, device: Device | None, has_tf32: bool, send: Sink
) -> None:
    """Without a device, the model is recorded on meta tensors and nothing is timed."""
    send(Activity("loading the model"))
    sources, where = sources_of(request.task), device.torch_device if device else META
    tasks = tasks_of(sources, request.task, cache)
    index, shape, dtype = as_asked(tasks, request.task, Rules(has_tf32), where.type == "cpu")
    spec = Spec(request, sources, dtype or "fp32", shape, Work(), listed_shape=index)
    spec = dataclasses.replace(spec, warnings=tasks[index].names.get(LEFT_OUT, ()))
    with applied(request, where), naming_the_line():
        if device is None:
            send(_projected(spec, cache, has_tf32))
            return
        task, budget = (
            load_task(spec, cache, where),
            Budget(_WEIGHTS_SHARE * device.info().memory_bytes),
        )
        with budget.building():
            inputs = inputs_of(task, spec, where)
        send(Activity("recording the model"))
        own: OwnCalls = {}
        cut = cut_model(task.reference, inputs, spec, has_tf32, not budget.is_exceeded, True, own)
        send(cut)
        time_model(cut, own, task.reference, inputs, device, send)


def time_model(
    cut: ModelCut,
    own: OwnCalls,
    reference: Callable[..., Any],
    inputs: Inputs,
    device: Device,
    send: Sink,
) -> None:
    """Times the model, its own kernels, and each other region briefly.

    The compile comes last, since it is the likeliest to end the process.
    """
    request = cut.spec.request
    if cut.is_whole:
        send(Activity("timing the model"))
        call = functools.partial(reference, *inputs)
        send(ModelTimed(*time_whole({"eager": call}, device, request.timer)))
    _time_own_kernels(own, request, device, send)
    _time_briefly(cut.regions, device, send)
    if not (cut.is_whole and "compile" in request.incumbent.names):
        return
    if any(each.region.phase for each in cut.regions):
        send(
            ModelTimed(ModelTime("compiled", reason="a loop that generates is not compiled whole"))
        )
    else:
        time_compiled(reference, inputs, cut.spec, device, send)


def operators_file(spec: Spec, cache: Path, where: torch.device) -> str:
    task = load_task(spec, cache, where)
    task = task.backward.forward if task.backward else task
    with applied(spec.request, where):
        try:
            return whole_file(
                Watched(task.reference, inputs_of(task, spec, where), False, may_skip=False)
            )
        except Mismatch as why:
            raise BadInput(f"the task cannot be written as one file, since {why}.") from why


def inputs_of(task: Task, spec: Spec, where: torch.device) -> Inputs:
    made = task.inputs(spec.shape, spec.dtype, where, spec.request.seed)
    is_placed = all(each.device == where for each in tensors_in(made))
    return made if is_placed else tuple(map_tensors(lambda each: each.to(where), made))


def _projected(spec: Spec, cache: Path, has_tf32: bool) -> ModelCut:
    """A small model that needs its values gets them on the CPU."""
    task, inputs = load_task(spec, cache, META), None
    try:
        inputs = inputs_of(task, spec, META)
        with placed_on(META):
            return cut_model(task.reference, inputs, spec, has_tf32)
    except Exception as error:
        if not is_about_meta(error) or storage_bytes(inputs) > MOST_CPU_BYTES:
            raise
    cpu = torch.device("cpu")
    task = load_task(spec, cache, cpu)
    return cut_model(task.reference, inputs_of(task, spec, cpu), spec, has_tf32)


def cut_model(
    reference: Callable[..., Any],
    inputs: Inputs,
    spec: Spec,
    has_tf32: bool,
    is_whole: bool = True,
    is_timed: bool = False,
    own: OwnCalls | None = None,
    recording: contextlib.AbstractContextManager[Any] | None = None,
) -> ModelCut:
    """Records a model, within the context `recording`, and writes its regions.

    `own` gets a call for each of its own kernels.
    """
    with recording or contextlib.nullcontext():
        watched = Watched(reference, inputs, has_tf32)
    # Only times can tell two cuts apart, and eager runs the same kernels in both.
    both_cuts = is_timed and bool(set(spec.request.incumbent.names) - {"eager"})
    graph, regions = watched.graph, named(parts_of(watched, both_cuts))
    if not regions:
        raise BadInput("the model ran none of torch's operators, so it has no regions.")
    if not is_whole and any(place.is_backward for place in watched.places.values()):
        raise BadInput("the model is too large for a training step on this device.")
    warnings = list(spec.warnings)
    warnings += [f"A pattern may have been missed, since {each}." for each in watched.faults]
    if any(each.cause is Cause.OWN_KERNEL for each in graph.obstacles):
        warnings.append(
            "The model may launch kernels in a way that cannot be seen, which are in no region."
        )
    if not is_whole:
        warnings.append(
            "The model is too large for the device, so it has no time of its own. It was "
            "recorded with later layers reusing earlier weights."
        )
    is_fixed = spec.request.task.dtype is None and spec.dtype == "fp32"
    dtype = dtype_of(inputs) if is_fixed else spec.dtype
    spec = dataclasses.replace(spec, dtype=dtype, warnings=tuple(warnings))
    files = tuple(region_file(watched, name, regions) for name in regions)
    for name, parts in regions.items():
        if own is not None and (kernel := watched.own_kernels.get(parts[0].span.main)):
            own[name] = kernel.call
    allow_tf32 = matmul_uses_tf32() or (None if convolution_uses_tf32() else False)
    return ModelCut(spec, files, allow_tf32, is_whole)


def _time_own_kernels(own: OwnCalls, request: Request, device: Device, send: Sink) -> None:
    """Times them here, since no worker has their code, and lets go of their tensors."""
    timer = create_timer("trace", device, request.timer)
    while own:
        name, call = own.popitem()
        send(Activity(f"timing {name}"))
        timing = sample({"": call}, timer, device, request.timer, matrix_work=False)[""]
        send(RegionTimed(name, timing.time_us))


def _time_briefly(regions: tuple[RegionFile, ...], device: Device, send: Sink) -> None:
    gc.collect()  # what the recording still holds
    device.release_memory()
    timer = create_timer("trace", device, BRIEF_TIMING)
    for each in (each for each in regions if each.text):
        send(Activity(f"timing {each.region.name}"))
        with contextlib.suppress(Exception):  # its own run will say why
            file: dict[str, Any] = {}
            exec(each.text, file)
            inputs = file["make_inputs"](dtype=None, device=device.torch_device, **file["SHAPE"])
            call = functools.partial(file["reference"], *inputs)
            timing = sample({"": call}, timer, device, BRIEF_TIMING, matrix_work=False)[""]
            send(RegionTimed(each.region.name, timing.time_us))


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """The model's own last line, and neither torch's nor ours."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not each.filename.startswith(_NOT_THE_MODELS)]
        if not own:
            raise
        if isinstance(error, ValueError) and Path(own[-1].filename).name in _OUR_FILES:
            raise BadInput(f"{error}.") from error
        cause = explain(error, 300).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError):
            cause = "the device's memory ran out. Use a smaller task.shape."
        elif re.search(r"\bmeta\b", cause, re.IGNORECASE):
            cause = "it needs its tensors' values, which a projection lacks. Rank it on a GPU."
        where = f"{own[-1].filename}, line {own[-1].lineno} ({own[-1].line})"
        raise BadInput(f"the model cannot be recorded at {where}:\n{cause}") from error
