"""The drop-in scripts: the arguments and output lines of three older tools, on the harness.

They run where nothing but torch is installed, so they use neither Hydra, MLflow nor rich.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

from harness.core.ceilings import GIGA
from harness.core.datasheets import datasheets
from harness.core.logged_run import LoggedRun
from harness.core.point import Point
from harness.core.request import default_request
from harness.core.run import Run
from harness.pipeline.audit import Audited, audit, paths_named
from harness.pipeline.expand import at_path
from harness.pipeline.roofline import roofline_run
from harness.pipeline.run import Pipeline
from harness.system.errors import BadInput
from harness.system.files import absolute
from harness.system.observer import Observer
from harness.system.text import harmless
from harness.tracking.records import Records

_COMPILED = ("compile", "max_autotune", "autocast")
_MARKS = {"too_small": "  <-- TOO SMALL", "marginal": "  <- marginal", "ok": ""}


def headroom(words: list[str]) -> int:
    parser = argparse.ArgumentParser("headroom.py", description="A grader's headroom and tier.")
    parser.add_argument("path", nargs="?", default="/tests/verify_env.py", type=Path)
    path, observer = absolute(parser.parse_args(words).path), Observer()
    if not path.exists():
        raise BadInput(f"there is no grader at {path}.")
    pipeline = Pipeline(observer, Records(observer.warn, uploads=False))
    try:
        run = pipeline.run(Point(request=at_path(default_request(), path)))
        if run.status == "projected":
            raise BadInput("the task spans several GPUs, so it cannot be timed.")
    except BadInput as error:
        observer.warn(str(error))
        print("HEADROOM: unsupported grader layout")
        return 0
    if not run.time_us:
        print(f"error: {harmless(run.tags['error'])}", file=sys.stderr)
        return 1
    print("\n".join(_headroom_lines(run)))
    for note in (*run.caveats, *LoggedRun.of(run).warnings):
        observer.warn(note)
    observer.output(f"Logged. `harness import {pipeline.records.home}` takes it to MLflow.\n")
    return 0


def _headroom_lines(run: Run) -> list[str]:
    sizes = [size for key, size in run.params.items() if key.startswith("shape.")]
    spelled = [{"true": "True", "false": "False"}.get(size, size) for size in sizes]
    unit = run.tags.get("unit") or ("bytes" if run.bound == "memory" else "flops")
    eager, times = (
        run.metrics.get("eager.time_us"),
        [run.metrics.get(f"{n}.time_us") for n in _COMPILED],
    )
    if fastest := min(filter(None, times), default=None):
        compiled = f"{fastest:.1f}us"
    else:
        wrong = run.tags.get("compile.status") == "wrong"
        kind = run.tags.get("compile.reason", "").partition(":")[0]
        kind = "WrongAnswer" if wrong else kind if kind.isalnum() else "WorkerError"
        compiled = f"NA compile failed: {kind}"
    return [
        f"HEADROOM shape=({', '.join(spelled)}{',' if len(sizes) == 1 else ''}) "
        f"metric={'GB/s' if unit == 'bytes' else 'TFLOP/s'}",
        f"HEADROOM roofline={run.floor_us:.1f}us eager={f'{eager:.1f}us' if eager else 'NA'} "
        f"compiled={compiled}",
        f"HEADROOM best={run.time_us:.1f}us  headroom={run.headroom:.2f}x  tier={run.tier}",
    ]


def audit_sizes(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "audit_sizes.py", description="Sizes the tasks in this folder."
    )
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    hardware, observer = datasheets()["h200_classic"], Observer()
    request = dataclasses.replace(default_request(), hardware=hardware, timeout_s=30.0)
    paths = paths_named([".", *parser.parse_args(words).tasks], request, observer)
    audited = audit(paths, request, observer)
    for each in audited:
        print(harmless(f"{each.request.task.name:<34} {_audit_line(each)}"))
    return int(any(each.as_run().status == "failed" for each in audited))


def _audit_line(audited: Audited) -> str:
    sizing, run = audited.sizing, audited.as_run()
    if sizing.spec is None:
        said = sizing.error.partition("\n")[0].replace(f"{sizing.kind}: ", "", 1)
        return f"audit failed: {sizing.kind}: {said}" if sizing.applies else f"n/a  ({said})"
    work, unit = sizing.spec.work, sizing.spec.unit
    if unit == "flops" or (unit is None and run.bound == "compute"):
        amount = f"TFLOP/s  max {work.flops / GIGA:8.1f} GFLOP"
    else:
        link = " [link]" if run.bound == "link" else ""
        amount = f"GB/s     max {(work.link_bytes if link else work.bytes) / 2**30:8.2f} GiB{link}"
    return f"{amount}   roofline {run.floor_us:8.1f} us{_MARKS[run.tags['size']]}"


def roofline(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "roofline.py", description="This device's ceilings, and a floor."
    )
    parser.add_argument("--flops", type=float)
    parser.add_argument("--bytes", type=float)
    parser.add_argument("--dtype", default="bf16")
    asked, observer = parser.parse_args(words), Observer()
    floor = roofline_run(asked.flops, asked.bytes, asked.dtype, "auto", None, None, observer)
    device = roofline_run(None, None, asked.dtype, "auto", None, None, observer)
    sizes, shared = device.metrics, device.metrics.get("shared_kb")
    print(
        f"device: {device.params['device']}  {device.params['architecture']}  "
        f"SMs={sizes['processors']:g}" + (f"  smem/block(opt-in)={shared:g} KB" if shared else "")
    )
    for name in ("copy", "read", "write"):
        print(f"{name} bandwidth: {sizes[f'{name}_gbps']:.0f} GB/s")
    for name in (key.removesuffix("_tflops") for key in sizes if key.endswith("_tflops")):
        print(f"{name} GEMM: {sizes[f'{name}_tflops']:.1f} TFLOP/s")
    if floor.floor_us:
        for name in ("compute", "memory"):
            print(f"{name} floor: {floor.metrics.get(f'{name}_floor_us', 0):.1f} us")
        intensity = floor.metrics.get("intensity", float("inf") if asked.flops else 0)
        print(f"intensity: {intensity:.1f} FLOP/byte")
        print(f"bound: {floor.bound}  floor: {floor.floor_us:.1f} us (cache reuse can beat it)")
    return 0
