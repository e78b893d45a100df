"""Times the built-in challengers, and one kernel as incumbent and as candidate.

python scripts/benchmarks candidates [challengers] [fairness]
"""

from benchmarks import ROOT
from benchmarks.launching import harness
from benchmarks.printing import headed, off, table
from harness.core.figures import times


def challengers() -> None:
    rows = []
    tasks = "task=rmsnorm,cross_entropy,softmax,topk"
    for run in harness("-m", tasks, "candidate=challenger", "incumbent=library"):
        metrics = run["metrics"]
        figures = [f"{metrics[key]:.1f}" for key in ("floor_us", "candidate.time_us")]
        ratios = [times(metrics[f"candidate.{key}"]) for key in ("headroom", "speedup")]
        rows.append([run["params"]["task"], *figures, *ratios, run["tags"].get("caveats", "")])
    table("task|floor µs|challenger µs|over floor|over the library|caveats", rows)


def fairness() -> None:
    """Times one kernel as an incumbent and again as a candidate."""
    rows = []
    for task, shape in (("softmax", "rows:512,cols:4096"), ("rmsnorm", ""), ("gemm", "m:2048")):
        itself = f"candidate.path={ROOT}/harness/engine/tasks/catalogue/{task}.py:library"
        [run] = harness(f"task={task}", f"task.shape={{{shape}}}", "incumbent=library", itself)
        old, new = (run["metrics"][f"{name}.time_us"] for name in ("library", "candidate"))
        rows.append([task, f"{old:.2f}", f"{new:.2f}", off(new, old)])
    table("task|as incumbent µs|as candidate µs|difference", rows)


def main(*names: str) -> None:
    for section in headed([challengers, fairness], names):
        section()
