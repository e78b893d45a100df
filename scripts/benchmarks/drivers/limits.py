"""Checks the limits that are named, and the time that is said to be reachable.

python scripts/benchmarks limits planted [LIMIT ...]
python scripts/benchmarks limits healthy
python scripts/benchmarks limits copies

`planted` judges the sixteen kernels in slow/, and `healthy` the challengers and cuBLAS, all with
counters. `copies` sets torch's copy beside `reachable_us` at sizes that the calibration lacks.
"""

import time

from benchmarks import ROOT, launching
from benchmarks.printing import table

_SLOW = ROOT / "scripts/benchmarks/slow"
_SHAPES = {
    "small_grid": ("scale", 8192, 8192),
    "spills": ("softmax", 2048, 32768),
    "uncoalesced": ("transpose", 8192, 8192),
    "bank_conflicts": ("transpose", 8192, 8192),
    "rereads": ("softmax", 1024, 131072),
    "low_occupancy": ("gemm", 2048, 2048),
    "no_tensor_cores": ("gemm", 2048, 2048),
    "special_functions": ("series", 8192, 8192),
}
_COPIED = (8e3, 5e4, 4e5, 2e6, 1e7, 4e7, 2e8, 1e9)
_HEADERS = "kernel|µs|over reachable|limits|MB moved|run s|caveats and warnings"


def _row(label: str, name: str, *words: str) -> list[str]:
    started = time.monotonic()
    [line] = launching.harness(*words, "counters=true", "timer.max_s=0.1", may_fail=True)
    metrics, tags = line["metrics"], line["tags"]
    if not (time_us := metrics.get(f"{name}.time_us")):
        return [label, "", "", "", "", "", tags.get(f"{name}.reason") or tags["error"]]
    said = [tags.get(key, "") for key in (f"{name}.fragile", "warnings")]
    return [
        label,
        f"{time_us:,.0f}",
        f"{time_us / metrics['reachable_us']:.2f}",
        tags.get(f"{name}.limits", ""),
        f"{metrics[f'{name}.dram_bytes'] / 1e6:,.0f}" if f"{name}.dram_bytes" in metrics else "",
        f"{time.monotonic() - started:.0f}",
        " ".join(filter(None, said)),
    ]


def planted(*limits: str) -> None:
    rows = []
    for limit in limits or _SHAPES:
        kernels = {
            "Triton": [f"candidate={_SLOW / 'in_triton.py'}:{limit}"],
            "CUDA": [f"candidate={_SLOW / 'in_cuda.py'}", f"candidate.args.limit={limit}"],
        }
        for language, words in kernels.items():
            is_a_copy = (language, limit) == ("CUDA", "low_occupancy")
            op, height, width = _SHAPES["small_grid" if is_a_copy else limit]
            shape = f"task.shape={{op:{op},rows:{height},cols:{width}}}"
            task = "task=file", f"task.path={_SLOW / 'task.py'}", shape, "incumbent=none"
            rows.append(_row(f"{limit}, {language}", "candidate", *task, *words))
    table(_HEADERS, rows)


def healthy() -> None:
    rows = [
        _row(task, "candidate", f"task={task}", "candidate=challenger", "incumbent=none")
        for task in ("rmsnorm", "softmax", "cross_entropy", "topk")
    ]
    table(_HEADERS, [*rows, _row("cuBLAS", "library", "task=gemm", "incumbent=library")])


def copies() -> None:
    rows = []
    for moved in _COPIED:
        task = (
            "task=expr",
            "task.expr=-x",
            f"task.inputs={{x:[{moved / 8:.0f}]}}",
            "task.dtype=fp32",
        )
        [line] = launching.harness(*task, "incumbent=eager", "timer.max_s=0.1")
        time_us, floor_us, reachable_us = map(
            line["metrics"].get, ("time_us", "floor_us", "reachable_us")
        )
        ratios = (f"{time_us / each:.2f}" for each in (floor_us, reachable_us))
        rows.append([f"{moved / 1e6:g}", f"{time_us:.2f}", *ratios])
    table("MB moved|µs|over the floor|over reachable", rows)


def main(job: str, *words: str) -> None:
    {"planted": planted, "healthy": healthy, "copies": copies}[job](*words)
