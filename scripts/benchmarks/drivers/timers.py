"""Measures the figures in docs/benchmarks.md, and prints them as Markdown.

    .venv/bin/python scripts/benchmark.py [SECTION ...]

Runs are logged like any others. Set HARNESS_HOME to keep them apart from yours.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from harness.cli.main import main
from harness.core.figures import times
from harness.report.formats import markdown_table

SPIN = "task=file", f"task.path={ROOT / 'scripts/benchmarks/spin.py'}", "incumbent=eager"
PLANTED = "task=file", f"task.path={ROOT / 'scripts/benchmarks/planted.py'}", "incumbent=eager"

SEVEN = "-m", "sweep=catalogue", "task=rmsnorm,swiglu,softmax,cross_entropy,topk,gemm,attention"

Line = dict[str, Any]


def harness(*words: str) -> list[Line]:
    """In this process, which saves importing torch and MLflow again."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*words, "--json"])
    if status:
        sys.exit(f"harness {' '.join(words)} exited with {status}\n{printed.getvalue()}")
    return [json.loads(line) for line in printed.getvalue().splitlines()]


def new_process(*words: str) -> tuple[str, float]:
    """What the command printed, and the seconds that it took from start to end."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    started = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "harness", *words],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return done.stdout, time.monotonic() - started


def table(headers: str, rows: list[list[str]]) -> None:
    print(markdown_table(headers.split("|"), rows), end="\n\n", flush=True)


def off(value: float, reference: float) -> str:
    return f"{100 * (value / reference - 1):+.1f}%"


def ceilings() -> None:
    with empty_caches():
        harness("tasks")  # imports torch
        started = time.monotonic()
        harness("roofline", "--flops=1", "--bytes=1")
        needed_s = time.monotonic() - started
    started = time.monotonic()
    [found] = harness("calibrate")
    print(f"{found['params']}\n\nBandwidth and one roof, with empty caches: {needed_s:.1f} s.")
    print(f"Every ceiling: {time.monotonic() - started:.1f} s.\n")
    table("figure|measured", [[name, f"{rate:.1f}"] for name, rate in found["metrics"].items()])


def tasks() -> None:
    rows = []
    for run in harness(*SEVEN, "experiment=catalogue"):
        metrics, tags, task = run["metrics"], run["tags"], run["params"]["task"]
        figures = [f"{metrics[key]:.1f}" for key in ("floor_us", "time_us")]
        verdict = [times(metrics["headroom"]), tags["tier"], tags.get("caveats", "")]
        rows.append([task, tags["best"], *figures, *verdict])
    table("task|best|floor µs|time µs|headroom|tier|caveats", rows)


def classic() -> None:
    rows = []
    for run in harness(*SEVEN, "preset=classic", "experiment=classic"):
        task, us = run["params"]["task"], run["metrics"]["time_us"]
        rows.append([task, f"{us:.0f}", run["tags"]["tier"]])
    table("task|time µs|tier", rows)


def spin() -> None:
    runs = harness("-m", *SPIN, "task.shape.us=2,10,50,200,1000", "timer=trace,events,best_of,loop")
    read = [f"{run['metrics']['time_us']:.2f}" for run in runs]
    rows = [[runs[at]["params"]["shape.us"], *read[at : at + 4]] for at in range(0, len(runs), 4)]
    table("spin µs|trace|events|best_of|loop", rows)


def repeatability() -> None:
    """Five commands, each with a launcher and a warm parent of its own."""
    words = "-m", *PLANTED, "task.shape.op=layer_norm,add,softmax,gemm", "--json"
    sweeps = [list(map(json.loads, new_process(*words)[0].splitlines())) for _ in range(5)]
    rows = []
    for runs in zip(*sweeps, strict=True):
        read = [run["metrics"]["time_us"] for run in runs]
        median = statistics.median(read)
        furthest = max(read, key=lambda us: abs(us - median))
        rows.append([runs[0]["params"]["shape.op"], f"{median:.1f}", off(furthest, median)])
    table("kernel|median µs|furthest of five", rows)


def sweep() -> None:
    """Each command is timed whole, with its start-up."""
    points = "task.shape.rows=2048,4096,8192,16384", "task.shape.cols=1024,2048,4096"
    words = "-m", "task=rmsnorm", *points, "experiment=shapes"
    started = time.monotonic()
    harness(*words)
    rows = [["all, first compiles", f"{time.monotonic() - started:.1f}", "", ""]]
    for incumbent in ("all", "eager"):
        _, whole_s = new_process(*words, f"incumbent={incumbent}")
        started = time.monotonic()
        harness(*words, f"incumbent={incumbent}")
        warm_s = time.monotonic() - started
        rows.append([incumbent, f"{whole_s:.1f}", f"{whole_s / 12:.2f}", f"{warm_s / 12:.2f}"])
    table("incumbent|12 points, s|s a point|without start-up", rows)


def replay() -> None:
    rows = []
    for old in harness(*SEVEN, "incumbent=[eager,library]", "experiment=replays"):
        [new] = harness("replay", old["run_id"])
        ratios = [new["metrics"].get(f"{name}.ratio") for name in ("eager", "library")]
        rows.append([old["params"]["task"], *(off(each, 1) if each else "" for each in ratios)])
    table("task|eager|library", rows)


def compare() -> None:
    """Twenty pairs of identical runs, and twenty with a slowdown of 3%. One process a run."""
    words = "-m", *PLANTED, "task.shape.op=layer_norm,add,softmax,gemm", "experiment=planted"
    identical, planted = [], []
    for rows in (16384, 20480, 24576, 28672, 32768):
        sweeps = [
            harness(*words, f"task.shape.rows={rows}", *more)[0]["tags"]["sweep"]
            for more in ([], [], ["env.vars.PLANTED_PCT=3"])
        ]
        identical += harness("compare", sweeps[0], sweeps[1])
        planted += harness("compare", sweeps[1], sweeps[2])
    lines = []
    for name, pairs in (("identical", identical), ("3% more work", planted)):
        calls = Counter(pair["tags"]["eager.change"] for pair in pairs)
        ratios = sorted(pair["metrics"]["eager.ratio"] for pair in pairs)
        counts = [str(calls[change]) for change in ("same", "unclear", "slower", "faster")]
        lines.append([name, *counts, f"{ratios[0]:.3f} to {ratios[-1]:.3f}"])
    table("pairs|same|unclear|slower|faster|ratios", lines)


def history() -> None:
    """Ten runs, of which the last three do 3% more work."""
    experiment = f"planted-{time.time_ns()}"
    for night in range(10):
        more = f"env.vars.PLANTED_PCT={3 * (night >= 7)}", f"tags.commit=night{night}"
        harness(*PLANTED, *more, f"experiment={experiment}")
    print(f"exit status {main(['history', '--experiment', experiment, '--check'])}\n")


def bench() -> None:
    """In a process of its own, which holds a GPU context."""
    time_us = harness("task=rmsnorm", "incumbent=library")[0]["metrics"]["time_us"]
    script = ROOT / "scripts/benchmarks/notebook.py"
    subprocess.run([sys.executable, script, str(time_us)], check=True)


def settings() -> None:
    """Two settings of one compiler, compared as a user would."""
    words = (
        "-m",
        "task=softmax,cross_entropy",
        "incumbent=compile",
        "env=default,coordinate_descent",
    )
    sweep_id = harness(*words, "experiment=settings")[0]["tags"]["sweep"]
    main(["compare", sweep_id, "--by", "env", "--markdown"])
    print()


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
    """One kernel, timed as an incumbent and again as a candidate."""
    rows = []
    for task, shape in (("softmax", "rows:512,cols:4096"), ("rmsnorm", ""), ("gemm", "m:2048")):
        itself = f"candidate.path={ROOT}/harness/engine/tasks/catalogue/{task}.py:library"
        [run] = harness(f"task={task}", f"task.shape={{{shape}}}", "incumbent=library", itself)
        old, new = (run["metrics"][f"{name}.time_us"] for name in ("library", "candidate"))
        rows.append([task, f"{old:.2f}", f"{new:.2f}", off(new, old)])
    table("task|as incumbent µs|as candidate µs|difference", rows)


def graders() -> None:
    """An audit of 1,000 graders, of which two in three are small enough to get a suggestion."""
    text = (ROOT / "examples/attention-grader/tests/verify_env.py").read_text()
    with tempfile.TemporaryDirectory() as folder:
        for index in range(1000):
            path = Path(folder, f"task-{index}/tests/verify_env.py")
            path.parent.mkdir(parents=True)
            path.write_text(text.replace("4096", str(512 + 6 * index)))
        printed, whole_s = new_process("audit", folder, "--json")
    sizes = Counter(json.loads(line)["tags"]["size"] for line in printed.splitlines())
    print(f"{dict(sizes)} in {whole_s:.1f} s\n")


def startup() -> None:
    """With empty caches, so the default run calibrates and compiles."""
    commands = [["--help"], ["roofline", "--flops=1e12", "--bytes=1e9", "--hardware=b200"], []]
    with empty_caches():
        rows = [
            [" ".join(["harness", *words]), f"{new_process(*words)[1]:.2f}"] for words in commands
        ]
    table("command|s", rows)


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, HARNESS_CACHE=empty):
        yield


SECTIONS = (
    ceilings,
    tasks,
    classic,
    spin,
    repeatability,
    sweep,
    replay,
    compare,
    history,
    bench,
    settings,
    challengers,
    fairness,
    graders,
    startup,
)

if __name__ == "__main__":
    by_name = {section.__name__: section for section in SECTIONS}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"unknown section {min(unknown)}. Choose from: {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        print(f"## {name}\n", flush=True)
        by_name[name]()
