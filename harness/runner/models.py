"""The jobs that record or time a model as a whole."""

from harness.core.events import CodeGenerated, Event, ModelCut, ModelTimed
from harness.core.jobs import CutModel, Job, TimeModel, WriteOperators
from harness.core.regions import KERNELS, PLAIN, ModelTime
from harness.core.request import Request
from harness.core.spec import Sources, Spec
from harness.runner.describe import has_tf32
from harness.runner.device_lock import holding_device
from harness.runner.pools import DevicePool, is_projected
from harness.runner.supervision import kernel_variables
from harness.runner.verifying import require_as_asked
from harness.runner.workers import Report
from harness.system.observer import Observer


def survey(pool: DevicePool, request: Request, observer: Observer) -> list[Event]:
    """Has a worker cut and time a model, and returns its events.

    They hold a ModelCut. What goes wrong after that costs only a figure.
    """
    platform = pool.platform_for(request.env, request.hardware, observer)
    require_as_asked(pool, request, observer)
    kind = None if is_projected(request.hardware, platform) else platform.device.kind
    job = CutModel(request, has_tf32(request.hardware, platform.device), device=kind)
    report = _run(pool, job, request, observer)
    [cut] = report.every(ModelCut) or [report.one(ModelCut)]
    names = ["eager", *(["compiled"] if "compile" in request.incumbent.names else [])]
    return _with_times(names if kind and cut.is_whole else [], report)


def applied_times(
    pool: DevicePool, spec: Spec, package: Sources, kernels: dict[str, str], observer: Observer
) -> dict[str, ModelTime]:
    """Has a worker time the model with and without a package's kernels. Returns times by form."""
    request = spec.request
    kind = pool.platform_for(request.env, request.hardware, observer).device.kind
    report = _run(pool, TimeModel(spec, package, kernels, device=kind), request, observer)
    events = _with_times([KERNELS.name, PLAIN.name], report)
    return {each.time.name: each.time for each in events if isinstance(each, ModelTimed)}


def as_operators(pool: DevicePool, spec: Spec, observer: Observer) -> str:
    """Returns a task file with the operators that the reference runs on the device at hand."""
    request = spec.request
    kind = pool.platform_for(request.env, request.hardware, observer).device.kind
    return _run(pool, WriteOperators(spec, device=kind), request, observer).one(CodeGenerated).code


def _run(pool: DevicePool, job: Job, request: Request, observer: Observer) -> Report:
    platform = pool.platform_for(request.env, request.hardware, observer)
    package = job.package if isinstance(job, TimeModel) else None
    environment = pool.kernel_environment(request.env, package, platform.device, observer)
    if job.device is None:
        return environment.run(job, observer, request.timeout_s)
    if "compile" in request.incumbent.names:
        environment.expect_compiles()
    with (
        holding_device(platform.device, observer) as used,
        environment.compile_caches(request, platform) as caches,
    ):
        used.append(environment)
        variables = caches | kernel_variables(environment, request)
        return environment.run(job, observer, request.timeout_s, variables)


def _with_times(names: list[str], report: Report) -> list[Event]:
    """Returns the events, with the reason for each of these times that a failure has cost."""
    if not report.failure:
        return list(report.events)
    timed = {each.time.name for each in report.every(ModelTimed)}
    reason = f"{report.failure.reason} (while {report.failure.doing})"
    lacking = (ModelTimed(ModelTime(name, reason=reason)) for name in names if name not in timed)
    return [*report.events, *lacking]
