"""From a Request to its Spec."""

import contextlib
import dataclasses

from harness.core.ceilings import GIGA, from_datasheet, lacks_precision
from harness.core.datasheets import unknown_peaks
from harness.core.device import DeviceInfo
from harness.core.events import Described, DeviceNeeded
from harness.core.jobs import Describe
from harness.core.request import Hardware, Request
from harness.core.settings import idle_settings
from harness.core.spec import Spec
from harness.runner.device_lock import holding_device
from harness.runner.pools import DevicePool, device_kind, is_projected
from harness.runner.verifying import age_of, require_as_asked
from harness.runner.workers import Report
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.system.secrets import holds_token


def describe(
    pool: DevicePool, request: Request, observer: Observer, stored: Spec | None = None
) -> Described:
    """Has a worker load the task, and returns its Spec.

    It refuses what cannot be measured, before anything is allocated. The sources in `stored` stand
    in for the files as they are now.
    """
    hardware, environment = request.hardware, pool.environment_for(request.env, observer)
    platform = environment.platform(device_kind(hardware), observer)
    require_as_asked(pool, request, observer)
    device, projected = platform.device, is_projected(hardware, platform)
    owner, offered = _peaks_of(hardware, device)
    # Eight-bit types exist for matrix work alone, so a card without their peak cannot run them.
    if request.task.dtype in ("fp8", "int8") and request.task.dtype not in offered:
        raise lacks_precision(owner, request.task.dtype, offered)
    job = Describe(
        request,
        stored.sources if stored else None,
        stored.candidate if stored else None,
        on_cpu=device.kind == "cpu" and not projected,
        has_tf32=has_tf32(hardware, device),
        timed=not projected,
        extra=stored.extra if stored else {},
    )
    report = environment.run(job, observer, request.timeout_s)
    if report.every(DeviceNeeded):
        job = dataclasses.replace(job, device="cpu" if projected else device.kind)
        report = _run_on(device, pool, job, observer)
    described = report.one(Described)
    spec = described.spec
    require_no_secret(spec)
    if spec.work_as_written and not set(spec.work.precisions) <= set(offered):
        spec = dataclasses.replace(spec, work=spec.work_as_written, work_as_written=None)
    for precision in spec.work.precisions:
        if precision not in offered:
            raise lacks_precision(owner, precision, offered)
    if spec.candidate and (projected or spec.spans_devices):
        cause = f"{hardware.name} is not here" if projected else "the task spans several GPUs"
        raise BadInput(f"the candidate cannot run: {cause}.")
    if not (projected or spec.spans_devices) and spec.tensor_bytes > device.memory_bytes:
        raise BadInput(
            f"the inputs and outputs take {spec.tensor_bytes / GIGA:,.1f} GB, and {device.name} "
            f"has {device.memory_bytes / GIGA:,.1f} GB of memory. Use a smaller shape."
        )
    warnings = idle_settings(request) + age_of(request.env, platform) + spec.warnings
    spec = dataclasses.replace(spec, warnings=warnings, region=stored.region if stored else None)
    return dataclasses.replace(described, spec=spec)


def _run_on(device: DeviceInfo, pool: DevicePool, job: Describe, observer: Observer) -> Report:
    """Runs the job on the device. What fails beside other workers is tried again alone."""
    environment, timeout_s = pool.environment_for(job.request.env, observer), job.request.timeout_s
    if pool.shared:
        with pool.shared.seat(device, 0, observer) as seat, contextlib.suppress(BadInput):
            report = environment.run(job, observer, timeout_s, seat=seat)
            if not seat.fell_short:
                return report
        pool.shared.wait_until_empty()
    with holding_device(device, observer) as used:
        used.append(environment)
        return environment.run(job, observer, timeout_s)


def require_no_secret(spec: Spec) -> None:
    for sources in filter(None, [spec.sources, spec.candidate, *spec.extra.values()]):
        for name, text in sources.texts.items():
            if holds_token(text):
                raise BadInput(
                    f"{name} holds a credential, and the file would be stored with the run. Have "
                    "it read from a variable."
                )


def has_tf32(hardware: Hardware, device: DeviceInfo) -> bool:
    owner, offered = _peaks_of(hardware, device)
    return "tf32" in (*offered, *unknown_peaks(owner))


def _peaks_of(hardware: Hardware, device: DeviceInfo) -> tuple[str, tuple[str, ...]]:
    """Returns the name of the datasheet or device whose peaks apply, and their precisions."""
    if hardware.is_datasheet:
        return hardware.name, tuple(from_datasheet(hardware).precisions)
    return device.name, device.precisions
