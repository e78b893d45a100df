"""For each device, a pool of warm environments, with the platform and ceilings that they find."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence

from harness.core.ceilings import Ceilings
from harness.core.datasheets import describes
from harness.core.device import CORE_VARIABLE, DeviceInfo, Platform
from harness.core.events import Calibrated
from harness.core.jobs import Calibrate
from harness.core.request import Env, Hardware, Request
from harness.core.spec import Sources
from harness.runner.ceilings import measured_ceilings
from harness.runner.environments import Environment, Environments
from harness.runner.sharing import SharedDevice
from harness.runner.standby import Standby
from harness.system.errors import BadInput
from harness.system.folders import cache_folder
from harness.system.observer import Observer

_CALIBRATION_STEP_S = 300.0
# Where both are set, ROCm reads the first.
VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def device_kind(hardware: Hardware) -> str:
    return "cpu" if hardware.name == "cpu" else "auto"


def is_projected(hardware: Hardware, platform: Platform) -> bool:
    present = hardware.any_device or describes(hardware, platform.device.name)
    return hardware.is_datasheet and not present


class DevicePool:
    """The environments that see one device."""

    def __init__(self, variables: dict[str, str] | None = None) -> None:
        self.variables, self.warm = variables, Environments(variables)
        self.shared: SharedDevice | None = None  # where several points are under way at once
        self.standby: Standby | None = None  # where one candidate follows another

    @contextlib.contextmanager
    def standing_by(self) -> Iterator["DevicePool"]:
        """Yields a pool with the same environments, which has a worker ready for each candidate."""
        pool = copy.copy(self)
        with contextlib.closing(Standby()) as pool.standby:
            yield pool

    def environment_for(self, env: Env, observer: Observer) -> Environment:
        return self.warm.get(env, cache_folder(), observer)

    def kernel_environment(
        self, env: Env, kernel: Sources | None, device: DeviceInfo, observer: Observer
    ) -> Environment:
        """Returns the environment in which a user's kernel runs.

        On a CPU, Triton must be told before it is imported that it is to interpret.
        """
        texts = kernel.texts.values() if kernel else []
        if device.kind == "cpu" and any("triton" in text for text in texts):
            env = dataclasses.replace(env, vars={"TRITON_INTERPRET": "1"} | env.vars)
        return self.environment_for(env, observer)

    def platform_for(self, env: Env, hardware: Hardware, observer: Observer) -> Platform:
        return self.environment_for(env, observer).platform(device_kind(hardware), observer)

    def ceilings_for(
        self,
        env: Env,
        hardware: Hardware,
        observer: Observer,
        precisions: Sequence[str] | None = None,
        renew: bool = False,
    ) -> Ceilings:
        """Returns the ceilings of the device that `env` finds.

        `precisions=None` asks for all that it has.
        """
        platform = self.platform_for(env, hardware, observer)

        def calibrate(job: Calibrate) -> Calibrated:
            # Runs share these ceilings, so an environment under test must not be what sets them.
            identity = self.platform_for(Env(), hardware, observer).device.identity
            own = self.environment_for(
                Env() if identity == platform.device.identity else env, observer
            )
            calibrated = own.run(job, observer, _CALIBRATION_STEP_S).one(Calibrated)
            own.settle()  # or the next run would take its worker for a neighbour
            return calibrated

        cache = cache_folder()
        return measured_ceilings(calibrate, cache, platform, hardware, observer, precisions, renew)


# It sees what this process sees, and so takes the first GPU.
DEFAULT_POOL = DevicePool()


def pools_for(devices: str, requests: Sequence[Request], observer: Observer) -> list[DevicePool]:
    """Returns a pool for each device that was asked for.

    `devices` is "all", or numbers among the visible GPUs. With hardware=cpu they are cores.
    """
    for name in VISIBLE:
        if any(name in request.env.vars for request in requests):
            raise BadInput(f"choose one of devices= and env.vars.{name}.")
    if all(request.hardware.name == "cpu" for request in requests):
        kind, cores = "core", sorted(os.sched_getaffinity(0))
        offered = [{CORE_VARIABLE: str(core), "OMP_NUM_THREADS": "1"} for core in cores]
    else:
        environment = DEFAULT_POOL.environment_for(requests[0].env, observer)
        environment.platform("auto", observer)
        kind, offered = "GPU", list(map(only_gpu, range(len(visible_gpus(environment.gpus)))))
    if devices == "all":
        return [DevicePool(each) for each in offered] or [DEFAULT_POOL]
    numbers = [int(each) for each in devices.split(",")]
    if max(numbers) >= len(offered):
        among = f"the {kind}s go from 0 to {len(offered) - 1}" if offered else "no GPU is visible"
        raise BadInput(f"devices={devices}, but {among}.")
    return [DevicePool(offered[number]) for number in numbers]


def only_gpu(index: int) -> dict[str, str]:
    """Returns the variables with which a worker sees that one of this process's GPUs."""
    return dict.fromkeys(_in_use(), visible_gpus(index + 1)[index])


def _in_use() -> tuple[str, ...]:
    return VISIBLE if VISIBLE[0] in os.environ else VISIBLE[1:]


def visible_gpus(count: int) -> list[str]:
    """Returns the first `count` visible GPUs, each as CUDA_VISIBLE_DEVICES would name it alone."""
    named = os.environ.get(_in_use()[0])
    every = map(str, range(count)) if named is None else map(str.strip, named.split(","))
    return list(every)[:count]
