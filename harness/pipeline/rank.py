"""Ranks a model: a sweep over its regions, under a parent that holds the model's own times."""

import dataclasses
from collections.abc import Sequence

from harness.analysis.regions import minor_among
from harness.config.placement import Placement
from harness.core.codec import to_json
from harness.core.device import Platform
from harness.core.events import Event, ModelCut, ModelTimed, RegionTimed
from harness.core.logged import as_text, request_params, run_name
from harness.core.point import Point
from harness.core.regions import OPTIMISER, RegionFile
from harness.core.request import TRACE, Incumbents, Request, TaskRequest
from harness.core.run import DESCRIPTION, Run
from harness.core.spec import Sources, Spec
from harness.core.work import Work
from harness.pipeline.dispatch import executor_for, pools_of
from harness.pipeline.executors.local import Executor
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import Swept, run_sweep
from harness.pipeline.sweep_kind import Closed, SweepKind
from harness.pipeline.traces import trace_events
from harness.report.regions import ranking_html, ranking_text
from harness.runner.describe import require_no_secret
from harness.runner.models import survey
from harness.runner.pools import is_projected
from harness.system.errors import BadInput
from harness.system.limits import require_few_points
from harness.tracking.journal import Entry
from harness.tracking.sweeps import Plan

MODEL = "model.json"  # among the parent's artifacts, beside regions/
OBSTACLE = "rank.obstacle"  # the tag that says why it cannot be applied


def with_table(parent: Run, runs: list[Run]) -> Closed:
    """Returns a ranking's parent with its table as its description, and the text of its page."""
    tags = parent.tags | {DESCRIPTION: ranking_text(parent, runs)}
    return dataclasses.replace(parent, tags=tags), {"ranking.html": ranking_html(parent, runs)}


RANKING = SweepKind(
    recognises=lambda parent: parent.is_ranking,
    close=lambda ending: with_table(ending.parent, ending.runs),
)


def rank(pipeline: Pipeline, placement: Placement, point: Point, tags: dict[str, str]) -> Swept:
    request = rankable(point)
    if placement.slurm is not None or placement.resume is not None:
        raise BadInput(
            "a model is recorded where the command runs, so start it on a node with the GPU. "
            "To go on with a ranking, use harness resume=ID."
        )
    pool, observer = pools_of(pipeline, placement, [point])[0], pipeline.observer
    executor = executor_for(pipeline, placement, [point])
    pipeline.wait_for_store()  # it would compete with a timing
    if request.task.name == TRACE:
        events, own_tags = trace_events(pool, request, observer)
        tags = tags | own_tags
    else:
        events = survey(pool, request, observer)
    [request] = [each.spec.request for each in events if isinstance(each, ModelCut)]
    platform = pool.platform_for(request.env, request.hardware, observer)
    return run_ranking(pipeline, events, platform, tags, executor, placement.words)


def rankable(point: Point) -> Request:
    """Returns the point's request with eager among its incumbents, since each saving is over that.

    Raises BadInput for settings that a ranking does not take.
    """
    request = point.request
    if request is None:
        raise BadInput(point.refusal)
    if request.candidate.name or request.incumbent.extra or request.task.library:
        raise BadInput("a kernel of your own is for one region. Give it to `harness apply`.")
    if request.task.floor_us or not request.incumbent.names:
        raise BadInput("a ranking takes neither task.floor_us nor incumbent=none.")
    names = tuple(dict.fromkeys(["eager", *request.incumbent.names]))
    return dataclasses.replace(
        request, incumbent=dataclasses.replace(request.incumbent, names=names)
    )


def run_ranking(
    pipeline: Pipeline,
    events: Sequence[Event],
    platform: Platform,
    tags: dict[str, str],
    executor: Executor,
    launch: tuple[str, ...] = (),
) -> Swept:
    [cut] = [each for each in events if isinstance(each, ModelCut)]
    require_no_secret(cut.spec)
    require_few_points(len(cut.regions))
    calls = {each.region.name: each.region.calls for each in cut.regions}
    times_us = {each.name: each.eager_us for each in events if isinstance(each, RegionTimed)}
    minor = minor_among({name: calls[name] * time_us for name, time_us in times_us.items()})
    points = tuple(
        _point(cut, e, e.region.name in minor, times_us.get(e.region.name)) for e in cut.regions
    )
    whole = _whole(cut, events, platform)
    points = tuple(dataclasses.replace(e, tags={"region.ranking": whole.run.name}) for e in points)
    return run_sweep(pipeline, RANKING, Plan(points, launch), tags, executor, whole)


def _point(cut: ModelCut, file: RegionFile, is_minor: bool, time_us: float | None) -> Point:
    request, name = cut.spec.request, file.region.name
    traced, allow_tf32 = file.region.traced, cut.allow_tf32
    if traced and allow_tf32 is None and "torch.float32" in file.text:
        allow_tf32 = traced.uses_tf32
    task = TaskRequest(f"{request.task.title} {name}", allow_tf32=allow_tf32)
    request = dataclasses.replace(request, task=task)
    if is_minor := is_minor and request.incumbent.names != ("eager",):
        only = Incumbents("eager", ("eager",))
        env = dataclasses.replace(request.env, inductor={})
        request = dataclasses.replace(request, incumbent=only, env=env, cache="warm")
    sources = Sources(f"{name}.py", {f"{name}.py": file.text})
    own_us = time_us if file.region.why_no_task and not traced else None
    region = dataclasses.replace(file.region, is_minor=is_minor, own_us=own_us)
    stored = Spec(request, sources, cut.spec.dtype, {}, Work(), region=region)
    refusal = f"it cannot be written as a task, since {file.obstacle}." if file.obstacle else None
    return Point({"region": name}, request, refusal, stored)


def disturbed(name: str) -> str:
    return f"Another program was using the GPU while the {name} model was timed."


def _whole(cut: ModelCut, events: Sequence[Event], platform: Platform) -> Entry:
    spec, request = cut.spec, cut.spec.request
    params = request_params(request) | ({"dtype": spec.dtype} if spec.dtype else {})
    params |= {f"shape.{dim}": as_text(size) for dim, size in spec.shape.items()}
    if not is_projected(request.hardware, platform):
        params |= {"device": platform.device.name, **platform.versions}
    figures, warnings = dict[str, float | None](), list(spec.warnings)
    for time in (each.time for each in events if isinstance(each, ModelTimed)):
        stem = "model" if time.name == "eager" else f"model_{time.name}"
        figures |= {f"{stem}_us": time.time_us, f"{stem}_busy_us": time.busy_us}
        if time.reason:
            warnings.append(f"The {time.name} model has no time: {time.reason}.")
        if time.is_shared:
            warnings.append(disturbed(time.name))
    obstacle = "" if cut.is_whole else "it is too large for the device"
    tags = {"kind": "rank", "warnings": "\n".join(warnings), OBSTACLE: obstacle}
    run = Run(
        name=f"rank {run_name(request.task.title, spec.shape, spec.dtype)}",
        params=params,
        metrics={key: us for key, us in figures.items() if us},
        tags={key: text for key, text in tags.items() if text},
    )
    # A package cannot put a kernel into an optimiser, which runs outside the model.
    applicable = (each for each in cut.regions if not each.region.name.startswith(OPTIMISER))
    texts = {f"regions/{each.region.name}.py": each.text for each in applicable}
    texts |= {MODEL: to_json(spec)}
    return Entry(run, {name: text.encode() for name, text in texts.items() if text})
