"""Finds out what this machine offers a measurement, and what to do about the rest."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.core.events import Diagnosed
from harness.core.figures import counted
from harness.core.jobs import Diagnose
from harness.core.request import Env, Request
from harness.runner.ceilings import cache_path, read_cache
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import BadInput, Failure
from harness.system.folders import cache_folder
from harness.system.observer import Observer
from harness.tracking.connection import exists, shown_uri
from harness.tracking.records import Records


@dataclass(frozen=True)
class Finding:
    part: str
    status: str  # "ok", "limited" where runs work without it, or "missing" where they do not
    detail: str


def diagnose(observer: Observer) -> list[Finding]:
    findings = []
    for part, check in (("torch", _device), ("mlflow", _storage)):
        try:
            for finding in check(observer):
                findings.append(finding)
        except (BadInput, Failure) as error:
            findings.append(Finding(part, "missing", str(error)))
    uv = importlib.util.find_spec("uv") or shutil.which("uv")
    return [*findings, _limit("uv", uv, "present", "env.torch needs it. Run: pip install uv")]


def _limit(part: str, present: object, good: str, advice: str) -> Finding:
    return Finding(part, "ok", good) if present else Finding(part, "limited", advice)


def _device(observer: Observer) -> Iterator[Finding]:
    environment = DEFAULT_POOL.environment_for(Env(), observer)
    platform = environment.platform("auto", observer)
    device, versions = platform.device, platform.versions
    facts = environment.run(Diagnose(device="auto"), observer, Request().timeout_s).one(Diagnosed)
    yield Finding("torch", "ok", f"{versions['torch']} on Python {versions['python']}")
    on_gpu = device.kind == "cuda"
    cause = (
        "Torch finds no GPU: check the driver and CUDA_VISIBLE_DEVICES."
        if facts.gpu_build
        else "This torch has no GPU support: install a CUDA or ROCm build."
    )
    yield _limit("gpu", on_gpu, device.name, f"Runs use the CPU, {device.name}. {cause}")
    triton = versions.get("triton", "")
    yield _limit("triton", triton, triton, "Compiling for a GPU needs it. Run: pip install triton")
    # Triton builds its launchers in C, and Inductor writes C++ for a CPU.
    variable, usual = ("CC", "gcc") if on_gpu else ("CXX", "g++")
    compiler = shutil.which(os.environ.get(variable, usual))
    yield _limit("compiler", compiler, compiler or "", f"torch.compile needs {usual}. Install it.")
    if on_gpu:
        fallback = "The profiler gives no records, so times come from events. Is CUPTI in use?"
        yield _limit("timer", facts.timer == "trace", "trace", fallback)
        blind = "Throttling will go unnoticed. On NVIDIA, run: pip install nvidia-ml-py"
        yield _limit("clocks", facts.reads_clocks, f"driver {versions.get('driver')}", blind)
    peaks = read_cache(cache_path(environment.cache, platform))["flops_per_s"]
    cached = f"cached for {', '.join(peaks)}" if peaks else "the first run will measure them"
    yield Finding("ceilings", "ok", cached)


def _storage(observer: Observer) -> Iterator[Finding]:
    records = Records(observer.warn)
    yield _folder("home", records.home, "HARNESS_HOME")
    yield _folder("cache", cache_folder(), "HARNESS_CACHE")
    where = shown_uri(records.home) + ("" if exists(records.home) else ", made by the first run")
    records.recover()
    behind = len(records.pending())
    advice = f"{where} lacks {counted(behind, 'run')} of the journal. Run: harness sync"
    yield _limit("mlflow", not behind, where, advice)


def _folder(part: str, folder: Path, variable: str) -> Finding:
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return Finding(part, "ok", str(folder))
    return Finding(part, "missing", f"{folder} cannot be written. Set {variable} to a folder.")
