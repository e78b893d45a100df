"""Measures how exact and how repeatable the harness's times are.

python scripts/benchmarks timers [spin] [repeatability] [replay] [bench]
"""

import statistics

from benchmarks import FOLDER, PLANTED_TASK, SEVEN_TASKS
from benchmarks.launching import harness, lines_in, timed, timed_python
from benchmarks.printing import headed, off, table

SPIN = "task=file", f"task.path={FOLDER / 'spin.py'}", "incumbent=eager"


def spin() -> None:
    runs = harness("-m", *SPIN, "task.shape.us=2,10,50,200,1000", "timer=trace,events,best_of,loop")
    read = [f"{run['metrics']['time_us']:.2f}" for run in runs]
    rows = [[runs[at]["params"]["shape.us"], *read[at : at + 4]] for at in range(0, len(runs), 4)]
    table("spin µs|trace|events|best_of|loop", rows)


def repeatability() -> None:
    """Runs one sweep five times, each with a launcher and a warm parent of its own."""
    words = "-m", *PLANTED_TASK, "task.shape.op=layer_norm,add,softmax,gemm", "--json"
    sweeps = [lines_in(timed(*words)[0]) for _ in range(5)]
    rows = []
    for runs in zip(*sweeps, strict=True):
        read = [run["metrics"]["time_us"] for run in runs]
        median = statistics.median(read)
        furthest = max(read, key=lambda us: abs(us - median))
        rows.append([runs[0]["params"]["shape.op"], f"{median:.1f}", off(furthest, median)])
    table("kernel|median µs|furthest of five", rows)


def replay() -> None:
    rows = []
    for old in harness("-m", *SEVEN_TASKS, "incumbent=[eager,library]", "experiment=replays"):
        [new] = harness("replay", old["run_id"])
        ratios = [new["metrics"].get(f"{name}.ratio") for name in ("eager", "library")]
        rows.append([old["params"]["task"], *(off(each, 1) if each else "" for each in ratios)])
    table("task|eager|library", rows)


def bench() -> None:
    """Sets `harness.bench` beside a run, in a process of its own, which holds a GPU context."""
    time_us = harness("task=rmsnorm", "incumbent=library")[0]["metrics"]["time_us"]
    print(timed_python(FOLDER / "notebook.py", time_us)[0])


def main(*names: str) -> None:
    for section in headed([spin, repeatability, replay, bench], names):
        section()
