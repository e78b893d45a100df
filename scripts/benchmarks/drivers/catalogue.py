"""Measures the card's ceilings, and seven built-in tasks with both recipes.

python scripts/benchmarks catalogue [ceilings] [tasks] [classic]
"""

import time

from benchmarks import SEVEN_TASKS
from benchmarks.launching import empty_caches, harness
from benchmarks.printing import headed, table
from harness.core.figures import times


def ceilings() -> None:
    with empty_caches():
        harness("tasks")  # imports torch
        started = time.monotonic()
        harness("roofline", "--flops=1", "--bytes=1")
        needed_s = time.monotonic() - started
    started = time.monotonic()
    [calibrated] = harness("calibrate")
    print(f"{calibrated['params']}\n\nBandwidth and one roof, with empty caches: {needed_s:.1f} s.")
    print(f"Every ceiling: {time.monotonic() - started:.1f} s.\n")
    table(
        "figure|measured", [[name, f"{rate:.1f}"] for name, rate in calibrated["metrics"].items()]
    )


def tasks() -> None:
    rows = []
    for run in harness("-m", *SEVEN_TASKS, "experiment=catalogue"):
        metrics, tags, task = run["metrics"], run["tags"], run["params"]["task"]
        figures = [f"{metrics[key]:.1f}" for key in ("floor_us", "time_us")]
        verdict = [times(metrics["headroom"]), tags["tier"], tags.get("caveats", "")]
        rows.append([task, tags["best"], *figures, *verdict])
    table("task|best|floor µs|time µs|headroom|tier|caveats", rows)


def classic() -> None:
    rows = []
    for run in harness("-m", *SEVEN_TASKS, "preset=classic", "experiment=classic"):
        task, us = run["params"]["task"], run["metrics"]["time_us"]
        rows.append([task, f"{us:.0f}", run["tags"]["tier"]])
    table("task|time µs|tier", rows)


def main(*names: str) -> None:
    for section in headed([ceilings, tasks, classic], names):
        section()
