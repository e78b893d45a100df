"""Times each kernel library through its adapter and directly.

python scripts/benchmarks libraries [OVERRIDE ...]
"""

from benchmarks import FOLDER
from benchmarks.launching import harness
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
    rows = []
    for name, task in TASKS.items():
        direct = f"incumbent.extra.direct={FOLDER}/direct.py:{name}"
        [run] = harness(f"task={task}", f"incumbent={name}", direct, *overrides)
        ours, theirs = (run["metrics"][f"{each}.time_us"] for each in (name, "direct"))
        version = run["tags"][f"{name}.version"]
        rows.append([version, task, f"{ours:,.1f}", f"{theirs:,.1f}", off(ours, theirs)])
    table("library|task|adapter µs|direct µs|difference", rows)
