"""From a Spec to its Measurement: the ceilings, and then each trial, under the device's lock."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from harness.core.ceilings import from_datasheet
from harness.core.measurement import Measurement, Trial
from harness.core.results import CANDIDATE
from harness.core.spec import Spec
from harness.runner.counters import Counting
from harness.runner.damaged_caches import despite_damage
from harness.runner.device_lock import holding_device
from harness.runner.pools import DevicePool, device_kind, is_projected
from harness.runner.supervision import incumbents_trial, kernel_caches, kernel_trial
from harness.system.observer import Observer
from harness.system.secrets import without_secrets


def measure(
    pool: DevicePool, spec: Spec, observer: Observer
) -> tuple[Measurement, Mapping[str, str | bytes]]:
    """Measures a Spec.

    Returns the Measurement, and by file name what the workers printed and compiled.
    """
    request, hardware = spec.request, spec.request.hardware
    environment = pool.environment_for(request.env, observer)
    platform = environment.platform(device_kind(hardware), observer)
    if is_projected(hardware, platform):
        return Measurement(
            platform, from_datasheet(hardware), (), environment.compiler_variables
        ), {}
    if hardware.is_datasheet:
        ceilings = from_datasheet(hardware)
    else:
        precisions = spec.work.precisions
        # A sure loser is known by the floor of its fp32 products.
        if request.incumbent.until_t4 and spec.reference_work.matrix_flops:
            precisions = (*precisions, *spec.reference_work.precisions, "fp32")
        ceilings = pool.ceilings_for(request.env, hardware, observer, precisions)
    if spec.spans_devices:
        return Measurement(platform, ceilings), {}
    if not request.incumbent.until_t4 and set(request.incumbent.names) - {"eager", "library"}:
        environment.expect_compiles()
    trials, files = [], dict[str, str]()
    device = platform.device

    def repeat(attempt: Callable[..., tuple[Trial, dict[str, str]]], is_own: bool) -> None:
        for _ in range(request.repeats):
            with environment.compile_caches(request, platform) as caches:
                if is_own:
                    environment.settle()
                folders = kernel_caches(caches) if is_own else caches
                trial, made = despite_damage(attempt, folders, observer)
            trials.append(trial)
            files.update(made | files)
            if not any(outcome.timing for outcome in trial.outcomes):
                break

    # Others' kernels come last, each in its own process, so that they can reach nothing else.
    kernels = {name: spec.extra.get(name) for name in request.incumbent.extra}
    if spec.candidate:
        kernels[CANDIDATE] = spec.candidate
    with holding_device(device, observer) as used, contextlib.ExitStack() as stack:
        used.append(environment)
        if counting := request.counters and Counting(environment, spec, device.architecture):
            stack.callback(counting.close)
        if request.incumbent.names:
            attempt = functools.partial(incumbents_trial, environment, spec, device.kind, ceilings)
            repeat(attempt, is_own=False)
            kernels = dict.fromkeys(trials[0].libraries.installed) | kernels
        for name, sources in kernels.items():
            # This may start importing torch.
            used.append(pool.kernel_environment(request.env, sources, device, observer))
            repeat(functools.partial(kernel_trial, used[-1], spec, name, device.kind), is_own=True)
        measurement = Measurement(platform, ceilings, tuple(trials), environment.compiler_variables)
        reports: Mapping[str, str | bytes] = {}
        if counting:
            for each in used:
                each.settle()
            measurement, reports = counting.added_to(measurement, observer)
    return measurement, {**{name: without_secrets(text) for name, text in files.items()}, **reports}
