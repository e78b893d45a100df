"""This process's warm environments, and the devices and ceilings that they find."""

import dataclasses
from collections.abc import Sequence

from harness.model.ceilings import Ceilings
from harness.model.device import DeviceInfo, Platform
from harness.model.observer import Observer
from harness.model.request import Env, Hardware
from harness.model.spec import Spec
from harness.runner.ceilings import measured_ceilings
from harness.runner.environments import Environment, Environments
from harness.runner.measuring import device_kind
from harness.tracking.folders import cache_folder

_WARM = Environments()


def environment_for(env: Env, observer: Observer) -> Environment:
    return _WARM.get(env, cache_folder(), observer)


def candidate_environment(spec: Spec, device: DeviceInfo, observer: Observer) -> Environment:
    """On a CPU, Triton must be told before it is imported that it is to interpret."""
    env, texts = spec.request.env, spec.candidate.texts.values() if spec.candidate else []
    if device.kind == "cpu" and any("triton" in text for text in texts):
        env = dataclasses.replace(env, vars={"TRITON_INTERPRET": "1"} | env.vars)
    return environment_for(env, observer)


def platform_for(env: Env, hardware: Hardware, observer: Observer) -> Platform:
    return environment_for(env, observer).platform(device_kind(hardware), observer)


def ceilings_for(
    env: Env,
    hardware: Hardware,
    observer: Observer,
    precisions: Sequence[str] | None = None,
    renew: bool = False,
) -> Ceilings:
    """Of the device that `env` finds. `precisions=None` asks for all that it has."""
    platform = platform_for(env, hardware, observer)

    def calibrator() -> Environment:
        # Runs share these ceilings, so an environment under test must not be what sets them.
        found = platform_for(Env(), hardware, observer).device.identity
        return environment_for(Env() if found == platform.device.identity else env, observer)

    cache = cache_folder()
    return measured_ceilings(calibrator, cache, platform, hardware, observer, precisions, renew)
