"""Times each kernel library through its adapter and directly.

python scripts/benchmarks libraries [OVERRIDE ...]
"""

from benchmarks import FOLDER
from benchmarks.launching import has_times, swept
from benchmarks.printing import off, table

TASKS = {
    "flashinfer": "mla_decode",
    "flash_attn": "attention",
    "liger": "swiglu",
    "quack": "softmax",
    "fla": "gated_delta",
    "cut_cross_entropy": "linear_cross_entropy",
}


def main(*overrides: str) -> None:
    direct, rows = f"incumbent.extra.direct={FOLDER}/direct.py", []
    points = [[f"task={task}", f"incumbent={e}", f"{direct}:{e}"] for e, task in TASKS.items()]
    for (name, task), run in zip(TASKS.items(), swept(points, *overrides), strict=True):
        if not has_times(run, name, "direct"):
            continue
        ours, theirs = (run["metrics"][f"{each}.time_us"] for each in (name, "direct"))
        version = run["tags"][f"{name}.version"]
        rows.append([version, task, f"{ours:,.1f}", f"{theirs:,.1f}", off(ours, theirs)])
    table("library|task|adapter µs|direct µs|difference", rows)
