"""From a Spec to its Measurement: the ceilings, and then each trial, under the device's lock."""

import functools

from harness.core.ceilings import from_datasheet
from harness.core.measurement import Measurement
from harness.core.spec import Spec
from harness.runner.damaged_caches import despite_damage
from harness.runner.device_lock import holding_device
from harness.runner.pools import DevicePool, device_kind, is_projected
from harness.runner.supervision import candidate_caches, candidate_trial, incumbents_trial
from harness.system.observer import Observer
from harness.system.secrets import without_secrets


def measure(pool: DevicePool, spec: Spec, observer: Observer) -> tuple[Measurement, dict[str, str]]:
    """The Measurement, and by file name what the workers printed and compiled."""
    request, hardware = spec.request, spec.request.hardware
    environment = pool.environment_for(request.env, observer)
    platform = environment.platform(device_kind(hardware), observer)
    if is_projected(hardware, platform):
        return Measurement(platform, from_datasheet(hardware)), {}
    if hardware.is_datasheet:
        ceilings = from_datasheet(hardware)
    else:
        precisions = spec.work.precisions
        # A sure loser is known by the floor of its fp32 products.
        if request.incumbent.until_t4 and spec.work.matrix_flops:
            precisions = (*precisions, "fp32")
        ceilings = pool.ceilings_for(request.env, hardware, observer, precisions)
    if spec.spans_devices:
        return Measurement(platform, ceilings), {}
    if not request.incumbent.until_t4 and set(request.incumbent.names) - {"eager", "library"}:
        environment.expect_compiles()
    trials, files = [], dict[str, str]()
    kind = platform.device.kind
    with holding_device(platform.device, observer) as used:
        used.append(environment)
        for _ in range(request.repeats if request.incumbent.names else 0):
            with environment.compile_caches(request, platform) as caches:
                attempt = functools.partial(incumbents_trial, environment, spec, kind, ceilings)
                trial, made = despite_damage(attempt, caches, observer)
            trials.append(trial)
            files = made | files
            if not any(outcome.timing for outcome in trial.outcomes):
                break
        # Only now, so that nothing a candidate does can reach the incumbents.
        for _ in range(request.repeats if spec.candidate else 0):
            with environment.compile_caches(request, platform) as caches:
                environment.settle()
                # This may start importing torch.
                used.append(pool.candidate_environment(spec, platform.device, observer))
                attempt = functools.partial(candidate_trial, used[-1], spec, kind)
                trial, made = despite_damage(attempt, candidate_caches(caches), observer)
            trials.append(trial)
            files = made | files
            if not trial.outcomes[0].timing:
                break
    measurement = Measurement(platform, ceilings, tuple(trials), environment.compiler_variables)
    return measurement, {name: without_secrets(text) for name, text in files.items()}
