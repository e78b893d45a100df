"""Measured ceilings, cached by physical device and driver so that runs share a floor."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.core.ceilings import CALIBRATION_VERSION, GIGA, Ceilings
from harness.core.codec import to_json
from harness.core.device import Platform
from harness.core.events import Calibrated
from harness.core.jobs import Calibrate
from harness.core.request import Hardware
from harness.runner.device_lock import holding_device
from harness.runner.workers import WorkerError
from harness.system.files import write_atomically
from harness.system.observer import Observer

_RATES = ("bytes_per_s", "flops_per_s", "copy_us", "special_per_s")


def measured_ceilings(
    calibrate: Callable[[Calibrate], Calibrated],
    cache: Path,
    platform: Platform,
    hardware: Hardware,
    observer: Observer,
    precisions: Sequence[str] | None = None,
    renew: bool = False,
) -> Ceilings:
    """Returns the device's ceilings, and measures only those that the cache lacks.

    `precisions=None` asks for every one that works.
    """
    device = platform.device
    needed = device.precisions if precisions is None else precisions
    wanted = list(dict.fromkeys(["fp32", *needed] if device.kind == "cpu" else needed))
    path, shared = cache_path(cache, platform), False
    rates = read_cache(path)
    with contextlib.ExitStack() as lock:
        if renew or _job_for(rates, wanted, device.kind):
            lock.enter_context(holding_device(device, observer))
            # Another run may have measured them meanwhile.
            rates = {key: {} for key in _RATES} if renew else read_cache(path)
        if job := _job_for(rates, wanted, device.kind):
            measured = calibrate(job)
            for key in _RATES:
                rates[key] |= getattr(measured, key)
            if shared := measured.shared:
                observer.warn("another program is using the GPU, so these ceilings are not kept.")
            else:
                try:
                    write_atomically(path, to_json(rates))
                except OSError as error:
                    observer.warn(f"the ceilings could not be kept in {path}: {error.strerror}.")
            for precision, reason in measured.unmeasured.items():
                if precisions is not None:
                    raise WorkerError(f"measuring the {precision} peak: {reason}")
                observer.warn(f"the {precision} peak could not be measured: {reason}")
    peaks = rates["flops_per_s"]
    if device.kind == "cpu":
        # A CPU without narrow arithmetic does narrow work fastest by widening it.
        peaks = {p: rate if p == "fp64" else max(rate, peaks["fp32"]) for p, rate in peaks.items()}
    return Ceilings(
        name=device.name,
        source="measured",
        bytes_per_s=rates["bytes_per_s"],
        flops_per_s=peaks,
        link_bytes_per_s=hardware.link_gbps * GIGA,
        caveats=("shared_gpu",) if shared else (),
        copy_us=rates["copy_us"],
        special_per_s=rates["special_per_s"].get("exp"),
    )


def _job_for(rates: dict[str, dict[str, Any]], wanted: list[str], kind: str) -> Calibrate | None:
    """Returns the job that measures what the rates lack, if they lack anything."""
    missing = tuple(precision for precision in wanted if precision not in rates["flops_per_s"])
    lacks_bandwidth, lacks_limits = not rates["bytes_per_s"], kind != "cpu" and not rates["copy_us"]
    job = Calibrate(lacks_bandwidth, missing, lacks_limits, device=kind)
    return job if lacks_bandwidth or missing or lacks_limits else None


def cache_path(cache: Path, platform: Platform) -> Path:
    # Nothing about torch or Triton belongs here: a new compiler must not move the floor.
    key = repr((platform.device.identity, platform.versions.get("driver"), CALIBRATION_VERSION))
    return cache / "ceilings" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def read_cache(path: Path) -> dict[str, dict[str, Any]]:
    """Returns the cached rates. A missing or damaged file reads as empty, and is measured again."""
    try:
        stored = json.loads(path.read_bytes())
        rates = {key: dict(stored.get(key, {})) for key in _RATES}
        sound = all(0 < rate < math.inf for each in rates.values() for rate in each.values())
        if sound and "read" in rates["bytes_per_s"]:
            return rates
    except (OSError, ValueError, AttributeError, TypeError):
        pass
    return {key: {} for key in _RATES}
