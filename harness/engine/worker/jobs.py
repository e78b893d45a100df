"""Carries out each kind of job, by handing it to the part of the engine that does such work."""

import dataclasses
from pathlib import Path

import torch

from harness.core import events, jobs
from harness.core.events import Activity, Sink
from harness.core.request import EVERY_LIBRARY, Request, TaskRequest, TimerSettings
from harness.engine.internals import require_inductor_options
from harness.engine.kernels.candidates import candidate_sources
from harness.engine.kernels.extra import extra_sources
from harness.engine.kernels.incumbents import incumbent_names
from harness.engine.kernels.libraries import library_names
from harness.engine.quality.auditing import with_flaws
from harness.engine.tasks.auditing import size_each
from harness.engine.tasks.catalogue import builtin_sources, catalogue_names
from harness.engine.tasks.describing import description_of
from harness.engine.tasks.finding import tasks_in
from harness.engine.tasks.footprint import Footprint
from harness.engine.tasks.loading import load_task, sources_of, tasks_of
from harness.engine.tasks.sizing import NeedsData, Rules
from harness.engine.tasks.sources import folder_with
from harness.engine.timing.calibration import calibrate
from harness.engine.timing.devices import Device, open_device
from harness.engine.timing.probing import probe
from harness.engine.timing.timers import create_timer, timer_names
from harness.engine.timing.turns import Turns
from harness.engine.traces.rows import regions_in
from harness.engine.trials.candidate import judge_candidate, start_candidate_process
from harness.engine.trials.incumbents import compile_ahead, time_extra, time_incumbents
from harness.engine.trials.judging.rehearsal import rehearse_judging
from harness.engine.trials.loading import task_kept_apart
from harness.engine.trials.settings import applied
from harness.engine.trials.showing import task_shown
from harness.engine.trials.survey import inputs_of, operators_file, survey_task
from harness.engine.worker.channel import Channel
from harness.system.errors import unknown

_NOT_RECORDED = "The reference was not recorded. It will be when an incumbent is timed.\n"


@torch.no_grad()
def run_job(job: jobs.Job, surroundings: jobs.Surroundings, channel: Channel) -> None:
    send, cache = channel.send, Path(surroundings.cache)
    turns = Turns(channel.wait_for if surroundings.takes_turns else None)
    match job:
        case jobs.Probe():
            send(probe(_device_of(job)))
        case jobs.Diagnose():
            send(_diagnose(_device_of(job)))
        case jobs.ListCatalogue():
            send(events.CatalogueListed(tuple(_listed(name, cache) for name in catalogue_names())))
        case jobs.FindTasks():
            send(Activity("looking for tasks"))
            send(events.TasksFound(tuple(map(str, tasks_in(Path(job.folder))))))
        case jobs.ListShapes():
            send(Activity("loading the task"))
            tasks = tasks_of(sources_of(job.task), job.task, cache)
            dimensions = tuple(tuple(each.shape) for each in tasks)
            send(events.ShapesListed(dimensions, tasks[0].ranking_by))
        case jobs.ReadKernel():
            sources = candidate_sources(job.request)
            assert sources
            send(events.KernelRead(sources))
        case jobs.ShowTask():
            send(Activity("running the reference"))
            where = _device_of(job).torch_device
            send(task_shown(load_task(job.spec, cache, where), job.spec, where))
        case jobs.Describe():
            send(_describe(job, cache, send))
        case jobs.SizeTasks():
            size_each(job.requests, job.ceilings, cache, send, with_flaws if job.quality else None)
        case jobs.Calibrate():
            send(calibrate(_device_of(job), job, send))
        case jobs.TimeIncumbents():
            send(Activity("loading the task"))
            device = _device_of(job, turns)
            task = load_task(job.spec, cache, device.torch_device)
            time_incumbents(task, job.spec, device, job.ceilings, send, job.settled, job.claims)
        case jobs.CompileAhead():
            device = _device_of(job, turns)
            task = load_task(job.spec, cache, device.torch_device)
            compile_ahead(task, job.spec, device, job.claims, send)
        case jobs.TimeExtra():
            send(Activity("loading the task"))
            device, footprint = _device_of(job, turns), Footprint()
            task = load_task(job.spec, cache, device.torch_device)
            time_extra(task, job.spec, job.name, device, cache, send, footprint)
        case jobs.CutModel():
            _check_choices(job.request)
            survey_task(
                job.request, cache, _device_of(job) if job.device else None, job.has_tf32, send
            )
        case jobs.ReadTrace():
            send(Activity("reading the trace"))
            send(regions_in(Path(job.path)))
        case jobs.WriteOperators():
            send(Activity("recording the task"))
            text = operators_file(job.spec, cache, _device_of(job).torch_device)
            send(events.CodeGenerated("task", text))
        case jobs.TimeModel():
            _time_model(job, cache, send)
        case jobs.JudgeCandidate() | jobs.AwaitCandidate():
            _judge(job, surroundings, channel)
        case _:
            raise NotImplementedError(f"no worker does {type(job).__name__}")
    if turns.ran_out_of_memory:
        send(events.RanOutOfMemory())


def _device_of(job: jobs.Job, turns: Turns | None = None) -> Device:
    assert job.device
    device = open_device(job.device)
    device.turns = turns or device.turns
    return device


def _judge(
    job: jobs.JudgeCandidate | jobs.AwaitCandidate,
    surroundings: jobs.Surroundings,
    channel: Channel,
) -> None:
    assert job.device
    # The fork closes its copy of the channel, so a candidate cannot write to the runner.
    process = start_candidate_process(job.spec, job.device, channel.close)
    device = _device_of(job)
    if isinstance(job, jobs.AwaitCandidate):
        rehearse_judging(job.spec, device)
        surroundings, given = channel.receive()
        assert isinstance(given, jobs.JudgeCandidate)
        job = given
    channel.send(Activity("loading the task"))
    task = load_task(job.spec, Path(surroundings.cache), device.torch_device)
    judge_candidate(task, job.spec, device, process, channel.send, surroundings, job.flaws)


def _time_model(job: jobs.TimeModel, cache: Path, send: Sink) -> None:
    # No other job needs the backend, and importing it defines operators.
    from harness.engine.swapping.package import Package
    from harness.engine.swapping.trial import FormsTrial

    send(Activity("loading the model"))
    device, spec = _device_of(job), job.spec
    task = task_kept_apart(spec, cache, device.torch_device)
    with applied(spec.request, device.torch_device):
        inputs = inputs_of(task, spec, device.torch_device)
        package = Package(folder_with(job.package, cache), device.torch_device.type)
        FormsTrial(task.reference, inputs, spec, device, send).run(package, job.kernels)


def _diagnose(device: Device) -> events.Diagnosed:
    return events.Diagnosed(
        gpu_build=bool(torch.version.cuda or torch.version.hip),
        timer=create_timer("trace", device, TimerSettings()).name,
        reads_clocks=device.state() is not None,
    )


def _listed(name: str, cache: Path) -> events.ListedTask:
    [task] = tasks_of(builtin_sources(name), TaskRequest(), cache)
    assert task.dtype
    return events.ListedTask(name, task.summary, task.shape, task.dtype, task.library is not None)


def _describe(job: jobs.Describe, cache: Path, send: Sink) -> events.Event:
    request = job.request
    _check_choices(request)
    sources = job.sources or sources_of(request.task)
    candidate = job.candidate or candidate_sources(request)
    extra = {
        name: code
        for name, reference in request.incumbent.extra.items()
        if (code := job.extra.get(name) or extra_sources(name, reference))
    }
    send(Activity("loading the task and counting its reference's work"))
    device = _device_of(job).torch_device if job.device else None
    # A built-in task's formula is tested, and counting beside it would only cost time.
    counts = not request.hardware.is_classic and request.task.path is not None
    rules = Rules(job.has_tf32, counts, request.seed, device, job.timed)
    try:
        description = description_of(request, sources, cache, rules, job.on_cpu)
    except NeedsData:
        return events.DeviceNeeded()
    timer = request.timer.name
    if job.on_cpu:
        timer = create_timer(timer, open_device("cpu"), request.timer).name
    spec = dataclasses.replace(description.spec, candidate=candidate, extra=extra)
    listing = description.count.listing() if description.count else _NOT_RECORDED
    return events.Described(spec, timer, listing)


def _check_choices(request: Request) -> None:
    known = [*incumbent_names(), *library_names(), EVERY_LIBRARY]
    for name in request.incumbent.names:
        if name not in known:
            raise unknown("incumbent", name, known)
    if request.timer.name not in timer_names():
        raise unknown("timer", request.timer.name, timer_names())
    require_inductor_options(request.env.inductor)
