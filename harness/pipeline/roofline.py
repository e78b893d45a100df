"""The roofline of work that is given as numbers, and a device's ceilings, as unlogged runs."""

from pathlib import Path

from harness.core.ceilings import GIGA, TERA, Ceilings, from_datasheet, lacks_precision
from harness.core.datasheets import datasheets, match_hardware
from harness.core.device import Platform
from harness.core.dtypes import parse_precision
from harness.core.numbers import require_not_negative, require_positive
from harness.core.request import Env, Hardware
from harness.core.roofline import floor_of, roofline_metrics
from harness.core.run import Run
from harness.core.tiers import size_of
from harness.core.work import Work
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import BadInput
from harness.system.observer import Observer


def roofline_run(
    flops: float | None,
    moved: float | None,
    dtype: str,
    hardware_name: str,
    time_us: float | None,
    config_dir: Path | None,
    observer: Observer,
) -> Run:
    require_not_negative("flops", flops)
    require_not_negative("bytes", moved)
    require_positive("the time", time_us)
    precision, hardware = parse_precision(dtype), hardware_named(hardware_name, config_dir)
    if flops is None and moved is None and time_us is None:
        return ceilings_run(hardware, observer)
    if not (flops or moved):
        raise BadInput("a floor needs work. Give flops, bytes or both, above zero.")
    work = Work({precision: flops} if flops else {}, bytes=moved or 0)
    ceilings, platform = _ceilings(hardware, observer, work.precisions)
    floor = floor_of(work, ceilings)
    caveats = ["below_floor"] if time_us and time_us < floor.us else []
    return Run(
        params={"dtype": precision, **_params(hardware, platform)},
        metrics=roofline_metrics(work, floor, time_us),
        tags={"bound": str(floor.bound), "size": size_of(floor.us), **_tags(ceilings, caveats)},
    )


def ceilings_run(hardware: Hardware, observer: Observer, renew: bool = False) -> Run:
    ceilings, platform = _ceilings(hardware, observer, None, renew)
    metrics = {f"{name}_gbps": rate / GIGA for name, rate in ceilings.bytes_per_s.items()}
    metrics |= {f"{name}_tflops": rate / TERA for name, rate in ceilings.flops_per_s.items()}
    sizes = {"cache_mb": hardware.cache_mb, "shared_kb": hardware.shared_kb}
    params = _params(hardware, platform)
    if platform:
        device = platform.device
        params["architecture"] = device.architecture
        sizes = {
            "processors": device.processors,
            "memory_gb": device.memory_bytes / GIGA,
            # Vendors quote these two in binary units.
            "cache_mb": device.cache_bytes / 2**20,
            "shared_kb": device.shared_bytes and device.shared_bytes / 2**10,
        }
    metrics |= {name: float(size) for name, size in sizes.items() if size}
    return Run(params=params, metrics=metrics, tags=_tags(ceilings, []))


def hardware_named(name: str, config_dir: Path | None) -> Hardware:
    if config_dir is None:
        choice = match_hardware(name, ["auto", "cpu", *datasheets()])
        return datasheets().get(choice, Hardware(name=choice))
    # Importing Hydra takes half a second, which only a user's own datasheet needs.
    from harness.config.points import points_of

    [point] = points_of([f"hardware={name}"], config_dir=config_dir)
    assert point.request
    return point.request.hardware


def _ceilings(
    hardware: Hardware, observer: Observer, precisions: tuple[str, ...] | None, renew: bool = False
) -> tuple[Ceilings, Platform | None]:
    if hardware.is_datasheet:
        return from_datasheet(hardware), None
    platform = DEFAULT_POOL.platform_for(Env(), hardware, observer)
    for precision in precisions or ():
        if precision not in platform.device.precisions:
            raise lacks_precision(platform.device.name, precision, platform.device.precisions)
    return DEFAULT_POOL.ceilings_for(Env(), hardware, observer, precisions, renew), platform


def _params(hardware: Hardware, platform: Platform | None) -> dict[str, str]:
    present = {"device": platform.device.name, **platform.versions} if platform else {}
    return {"hardware": hardware.name, **present}


def _tags(ceilings: Ceilings, caveats: list[str]) -> dict[str, str]:
    tags = {"ceilings": ceilings.source, "caveats": ",".join([*caveats, *ceilings.caveats])}
    return {name: text for name, text in tags.items() if text}
