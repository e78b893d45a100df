"""Sets the harness's timer beside four others, on the same kernels. NVIDIA only.

    pip install cuda-bench && python scripts/benchmarks peers [PROCESSES]

The truth is a spin's length, and Nsight Compute's time for any other kernel. Each timer runs with
its own defaults, apart from a time limit on nvbench, in new processes that take turns.
"""

import csv
import json
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or forks could not use the GPU

import torch
import torch.utils.benchmark
import triton.testing

from benchmarks import FOLDER
from harness.core.request import TimerSettings
from harness.engine.timing.devices import open_device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import create_timer
from harness.report.formats import markdown_table

SPINS_US = {f"spin {us}": us for us in (2, 10, 50, 200, 1000)}
PROFILED_CALLS = 7
# By default it samples until the kernel has run for 0.5 s, which for a short one takes 15 s.
NVBENCH_LIMIT = "--timeout", "0.7"
Call = Callable[[], object]
Readings = dict[str, tuple[float, float]]  # by kernel: its µs, and the reading's seconds


def kernels() -> Iterator[tuple[str, Call]]:
    """Yields each kernel by its name, after one call of it and a rest for the card."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    spin = runpy.run_path(str(FOLDER / "spin.py"))["reference"]
    cases = {name: (spin, normal(1), us) for name, us in SPINS_US.items()}
    cases |= {f"add {n} MiB": (torch.add, normal(n * 2**19), normal(n * 2**19)) for n in (8, 256)}
    cases["softmax 4096²"] = torch.softmax, normal(4096, 4096), -1
    cases |= {f"gemm {n}³": (torch.mm, normal(n, n), normal(n, n).T) for n in (4096, 8192)}
    for name, (function, *inputs) in cases.items():
        function(*inputs)
        torch.cuda.synchronize()
        time.sleep(0.1)
        yield name, lambda function=function, inputs=inputs: function(*inputs)


def each_kernel(read: Callable[[str, Call], float]) -> Readings:
    readings = {}
    for name, call in kernels():
        if not readings:
            read(name, call)  # no timer is charged for its own first use
        started = time.perf_counter()
        readings[name] = read(name, call), time.perf_counter() - started
    return readings


def harness() -> Readings:
    device, settings = open_device("cuda"), TimerSettings()
    timer = create_timer("trace", device, settings)
    assert timer.name == "trace"

    def read(name: str, call: Call) -> float:
        return sample({"": call}, timer, device, settings, matrix_work="gemm" in name)[""].time_us

    return each_kernel(read)


def do_bench() -> Readings:
    return each_kernel(lambda _, call: 1e3 * triton.testing.do_bench(call, return_mode="median"))


def torch_benchmark() -> Readings:
    def read(_: str, call: Call) -> float:
        timer = torch.utils.benchmark.Timer("call()", globals={"call": call})
        return 1e6 * timer.blocked_autorange().median

    return each_kernel(read)


def classic() -> Readings:
    timer = create_timer("best_of", open_device("cuda"), TimerSettings())
    return each_kernel(lambda _, call: timer.read(call, 1).time_us)


def nvbench() -> Readings:
    from cuda import bench

    calls, seconds = dict(kernels()), []

    def measure(state: bench.State) -> None:
        call = list(calls.values())[state.get_int64("kernel")]
        with torch.cuda.stream(torch.cuda.ExternalStream(state.get_stream().addressof())):
            call()  # takes this stream's memory, which would deadlock behind nvbench's own kernel
            torch.cuda.synchronize()
            time.sleep(0.1)
            started = time.perf_counter()
            state.exec(lambda launch: call(), batched=False)
            seconds.append(time.perf_counter() - started)

    bench.register(measure).add_int64_axis("kernel", list(range(len(calls))))
    with tempfile.TemporaryDirectory() as folder:
        bench.run_all_benchmarks(
            ["nvbench", "--json", f"{folder}/out.json", "--quiet", *NVBENCH_LIMIT]
        )
        states = json.loads(Path(folder, "out.json").read_text())["benchmarks"][0]["states"]
    means = [
        1e6 * float(summary["data"][0]["value"])
        for state in states
        for summary in state["summaries"]
        if summary["tag"] == "nv/cold/time/gpu/mean"
    ]
    return dict(zip(calls, zip(means, seconds, strict=True), strict=True))


def under_nsight() -> None:
    for name, call in kernels():
        print(f"kernel {name}", flush=True)
        for _ in range(PROFILED_CALLS):
            time.sleep(0.1 * ("gemm" in name))
            torch.cuda.profiler.start()
            call()
            torch.cuda.profiler.stop()


def nsight_us() -> dict[str, float]:
    options = "--clock-control none --profile-from-start off --metrics gpu__time_duration.sum"
    options += " --csv --print-units base"
    command = ["ncu", *options.split(), sys.executable, str(FOLDER), "peers", "under_nsight"]
    lines = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()
    names = [line.removeprefix("kernel ") for line in lines if line.startswith("kernel ")]
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    us = [float(row["Metric Value"].replace(",", "")) / 1e3 for row in rows]
    groups = [us[at : at + PROFILED_CALLS] for at in range(0, len(us), PROFILED_CALLS)]
    return dict(zip(names, map(statistics.median, groups), strict=True))


def in_new_process(function: Callable[[], object]) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def card() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def compare(processes: int) -> None:
    timers = harness, do_bench, nvbench, torch_benchmark, classic
    results: dict[str, list[Readings]] = {timer.__name__: [] for timer in timers}
    print(f"{in_new_process(card)}. {processes} processes for each timer.\n", flush=True)
    for _ in range(processes):
        for timer in timers:
            results[timer.__name__].append(in_new_process(timer))
            print(
                timer.__name__, json.dumps(results[timer.__name__][-1]), file=sys.stderr, flush=True
            )
    nsight = nsight_us()
    truth = nsight | SPINS_US

    def column(timer: str, kernel: str, part: int = 0) -> list[float]:
        return [readings[kernel][part] for readings in results[timer]]

    def error(timer: str, kernel: str, against: dict[str, float] = truth) -> float:
        return 100 * abs(statistics.median(column(timer, kernel)) / against[kernel] - 1)

    def spread(timer: str, kernel: str) -> float:
        us = column(timer, kernel)
        return 100 * (max(us) - min(us)) / statistics.median(us)

    long = [kernel for kernel in truth if truth[kernel] > 50]
    summaries: dict[str, Callable[[str], str]] = {
        "Worst error": lambda t: f"{max(error(t, k) for k in truth):.1f}%",
        "Over 50 µs, furthest from Nsight": lambda t: (
            f"{max(error(t, k, nsight) for k in long):.1f}%"
        ),
        "Worst spread": lambda t: f"{max(spread(t, k) for k in truth):.1f}%",
        "Median spread": lambda t: f"{statistics.median(spread(t, k) for k in truth):.2f}%",
    }
    for kernel in ("add 256 MiB", "softmax 4096²", "gemm 4096³"):
        summaries[f"ms to read {kernel}"] = lambda t, k=kernel: (
            f"{1e3 * statistics.median(column(t, k, 1)):.0f}"
        )
    rows = [
        [k, f"{nsight[k]:.1f}", *(f"{statistics.median(column(t, k)):.1f}" for t in results)]
        for k in truth
    ]
    rows += [[title, "", *map(summary, results)] for title, summary in summaries.items()]
    headers = ["µs", "Nsight Compute", *results]
    print(markdown_table(headers, rows, headers[1:]))


def main(processes: str = "5") -> None:
    if processes == "under_nsight":
        under_nsight()
    else:
        compare(int(processes))
