"""Holds an environment, as its worker saw it, to what was asked for."""

import datetime
from collections.abc import Iterator

from harness.core.datasheets import describes
from harness.core.device import Platform
from harness.core.request import Env, Request
from harness.runner.environments import Environment
from harness.runner.pools import VISIBLE, DevicePool, device_kind
from harness.runner.versions import floats, is_met, name_in, requirement, satisfies
from harness.system.errors import BadInput
from harness.system.observer import Observer


def require_as_asked(pool: DevicePool, request: Request, observer: Observer) -> None:
    env, environment = request.env, pool.environment_for(request.env, observer)
    platform = environment.platform(device_kind(request.hardware), observer)
    for name, wanted in env.pins.items():
        seen = platform.versions.get(name)
        if not satisfies(seen, wanted):
            has = f"{name} {seen}" if seen else f"no {name}"
            raise BadInput(f"env.{name} is {wanted}, but {environment.python} imports {has}.")
    if complaint := next(_unmet(env, environment, platform), None):
        raise BadInput(complaint)
    _require_same_gpu(pool, request, platform, observer)


def _unmet(env: Env, environment: Environment, platform: Platform) -> Iterator[str]:
    imported = {name: platform.versions.get(name) for name in ("torch", "triton")}
    seen = platform.packages | imported
    for wanted in env.packages:
        name = name_in(wanted)
        if (version := seen.get(name)) and not is_met(wanted, version):
            yield f"env.packages has {wanted}, but {environment.python} imports {name} {version}."
    # These two were kept as they were at hand. A Triton that was asked for overrules any package's.
    chosen = {*map(name_in, env.packages), *env.pins} & {"triton"}
    for package, requirements in environment.requires.items():
        for wanted in requirements:
            name = name_in(wanted)
            version = (
                imported.get(name) if name not in chosen and name not in platform.packages else None
            )
            if version and not is_met(wanted, version):
                yield f"{package} requires {wanted}, and {version} is at hand. Set env.{name}."


def _require_same_gpu(
    pool: DevicePool, request: Request, platform: Platform, observer: Observer
) -> None:
    """Raises BadInput if the environment cannot use a GPU that the harness's own can.

    A build of torch that does not fit the driver would otherwise time the CPU.
    """
    hardware, env = request.hardware, request.env
    if platform.device.kind != "cpu" or hardware.name == "cpu":
        return
    if not (env.python or env.pins or env.packages):
        return
    base = Env(vars={name: text for name, text in env.vars.items() if name in VISIBLE})
    card = pool.platform_for(base, hardware, observer).device
    is_wanted = not hardware.is_datasheet or hardware.any_device or describes(hardware, card.name)
    if card.kind != "cpu" and is_wanted:
        raise BadInput(
            f"torch {platform.versions['torch']} cannot use {card.name}, as the harness's own "
            "does. Its build may not fit the driver. Choose another with env.index_url, or add "
            "hardware=cpu."
        )


def age_of(env: Env, platform: Platform) -> tuple[str, ...]:
    """Returns a warning, if newer releases may fit the request by now."""
    wanted = [*(requirement(*pin) for pin in env.pins.items()), *env.packages]
    if not (platform.built_on and any(map(floats, wanted))) or env.constraints:
        return ()
    days = (datetime.date.today() - datetime.date.fromisoformat(platform.built_on)).days
    said = f"The environment's versions were chosen on {platform.built_on}."
    return (f"{said} env.renew=true looks for newer ones.",) if days > 0 else ()
