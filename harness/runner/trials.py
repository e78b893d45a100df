"""From a Request to its Spec, and from a Spec to its Measurement."""

import functools
from collections.abc import Callable

from harness.core.ceilings import GIGA, Ceilings, from_datasheet, lacks_precision
from harness.core.codec import decode
from harness.core.datasheets import describes
from harness.core.device import Platform
from harness.core.measurement import Measurement
from harness.core.request import Hardware, Request
from harness.core.roofline import floor_of
from harness.core.spec import Spec
from harness.runner.damaged_caches import despite_damage
from harness.runner.device_lock import holding_device
from harness.runner.environments import Environment
from harness.runner.judging import candidate_caches, judge
from harness.runner.supervision import run_trial
from harness.runner.versions import satisfies
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.system.secrets import without_secrets


def device_kind(hardware: Hardware) -> str:
    return "cpu" if hardware.name == "cpu" else "auto"


def is_projected(hardware: Hardware, platform: Platform) -> bool:
    present = hardware.any_device or describes(hardware, platform.device.name)
    return hardware.is_datasheet and not present


def describe(
    environment: Environment, request: Request, observer: Observer, stored: Spec | None = None
) -> Spec:
    """Refuses what cannot be measured, before anything is allocated.

    The sources in `stored` stand in for the files as they are now.
    """
    hardware = request.hardware
    platform = environment.platform(device_kind(hardware), observer)
    _require_versions(request, platform, environment.python)
    device, projected = platform.device, is_projected(hardware, platform)
    offered = from_datasheet(hardware).precisions if hardware.is_datasheet else device.precisions
    owner = hardware.name if hardware.is_datasheet else device.name
    # Eight-bit types exist for matrix work alone, so a card without their roof cannot run them.
    if request.task.dtype in ("fp8", "int8") and request.task.dtype not in offered:
        raise lacks_precision(owner, request.task.dtype, offered)
    job = {
        "request": request,
        "stored": stored and stored.sources,
        "stored_candidate": stored and stored.candidate,
        "cache": str(environment.cache),
        "on_cpu": device.kind == "cpu" and not projected,
        "has_tf32": "tf32" in offered,
        "timed": not projected,
        "kind": None,
    }
    report = environment.run("describe", job, observer, request.timeout_s).require()
    if not report.events["spec"]:  # the work depends on the data
        with holding_device(device, observer) as used:
            used.append(environment)
            job["kind"] = "cpu" if projected else device.kind
            report = environment.run("describe", job, observer, request.timeout_s).require()
    spec = decode(Spec, report.events["spec"][0])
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
    return spec


def _require_versions(request: Request, platform: Platform, python: str) -> None:
    for name, wanted in request.env.pins.items():
        seen = platform.versions.get(name)
        if not satisfies(seen, wanted):
            has = f"{name} {seen}" if seen else f"no {name}"
            raise BadInput(f"env.{name} is {wanted}, but {python} imports {has}.")


def measure(
    environment: Environment,
    spec: Spec,
    observer: Observer,
    calibrate: Callable[[], Ceilings],
    for_candidate: Callable[[], Environment],
) -> tuple[Measurement, dict[str, str]]:
    """The Measurement, and by file name what the workers printed and compiled."""
    request, hardware = spec.request, spec.request.hardware
    platform = environment.platform(device_kind(hardware), observer)
    if is_projected(hardware, platform):
        return Measurement(platform, from_datasheet(hardware)), {}
    ceilings = from_datasheet(hardware) if hardware.is_datasheet else calibrate()
    if spec.spans_devices:
        return Measurement(platform, ceilings), {}
    if not request.incumbent.until_t4 and set(request.incumbent.names) - {"eager", "library"}:
        environment.expect_compiles()
    floor_us = floor_of(spec.work, ceilings).us
    trials, files = [], dict[str, str]()
    kind = platform.device.kind
    with holding_device(platform.device, observer) as used:
        used.append(environment)
        for _ in range(request.repeats if request.incumbent.names else 0):
            with environment.compile_caches(request, platform) as caches:
                attempt = functools.partial(run_trial, environment, spec, kind, floor_us)
                trial, made = despite_damage(attempt, caches, observer)
            trials.append(trial)
            files = made | files
            if not any(outcome.timing for outcome in trial.outcomes):
                break
        # Only now, so that nothing a candidate does can reach the incumbents.
        for _ in range(request.repeats if spec.candidate else 0):
            with environment.compile_caches(request, platform) as caches:
                environment.settle()
                used.append(for_candidate())  # which may start importing torch
                attempt = functools.partial(judge, used[-1], spec, kind)
                trial, made = despite_damage(attempt, candidate_caches(caches), observer)
            trials.append(trial)
            files = made | files
            if not trial.outcomes[0].timing:
                break
    return Measurement(platform, ceilings, tuple(trials), environment.compiler_variables), {
        name: without_secrets(text) for name, text in files.items()
    }
