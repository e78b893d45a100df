"""Measures the card's ceilings, seven built-in tasks with both recipes, and what is left in all.

python scripts/benchmarks catalogue [ceilings] [tasks] [classic] [headroom]

`headroom` needs the kernel libraries, and a first build of FlashInfer's kernels takes long.
"""

import tempfile
import time
from pathlib import Path

from benchmarks import FOLDER, SEVEN_TASKS
from benchmarks.launching import empty_caches, harness, printed_by, swept
from benchmarks.printing import headed, table
from harness.core.figures import times

# Compilers keep these references' fp32 products, or take minutes on their loops.
_UNCOMPILED = (
    *("gated_delta", "ragged_prefill", "paged_decode", "mla_decode", "linear_cross_entropy"),
    *("top_p", "decode_attention", "gemm_fp8_block", "grouped_gemm", "batched_gemm"),
    *("gemm_epilogue", "gemm_fp8"),
)
_FEWER = "incumbent=[eager,library,rewritten,libraries]"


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


def headroom() -> None:
    common = "experiment=headroom", "timer.max_s=0.5", "timeout_s=7200"
    experts = "task=moe", _FEWER, f"incumbent.extra.flashinfer={FOLDER}/direct.py:fused_moe"
    seven = harness("-m", *SEVEN_TASKS, *common)
    listed = {each["params"]["task"] for each in harness("tasks")}
    done = {run["params"]["task"] for run in seven}
    points = [
        [f"task={name}", _FEWER] if name in _UNCOMPILED else [f"task={name}"]
        for name in sorted(listed - done - {"moe"})
    ]
    others = swept([experts, *points], *common)
    with tempfile.TemporaryDirectory() as folder:
        ids = (run["run_id"] for run in seven + others)
        printed_by("report", *ids, "--out", f"{folder}/table.md")
        print(Path(folder, "table.md").read_text())


def main(*names: str) -> None:
    for section in headed([ceilings, tasks, classic, headroom], names):
        section()
