"""Sets logged KernelBench runs beside their floors and the published times.

harness task=file task.path=KERNELBENCH/KernelBench/level1 incumbent=eager experiment=level1
python scripts/benchmarks kernelbench level1 \\
    KERNELBENCH/results/timing/H100_Modal/baseline_time_torch.json
"""

import json
from pathlib import Path

from benchmarks.printing import table
from harness.core.figures import digits, times
from harness.tracking.records import Records


def main(experiment: str, timings: str) -> None:
    published = json.loads(Path(timings).read_text())[experiment]
    rows = []
    for run in reversed([each for each in Records(print).runs(experiment) if not each.is_sweep]):
        task, us = run.params["task"], run.metrics.get("eager.time_us")
        their_ms = (published.get(f"{task}.py") or {}).get("mean")
        ratio = f"{us / their_ms / 1e3:.2f}" if us and their_ms else ""
        notes = run.tags.get("error") or " ".join(run.caveats)
        rows.append([task, digits(run.floor_us), digits(us), times(run.headroom), ratio, notes])
    table("task|floor µs|eager µs|headroom|over published|notes", rows)
