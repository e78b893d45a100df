"""Times whole commands on seven tasks, beside the classic recipe run as one process for each.

    python scripts/speed.py [steps]

`steps` only shows where one command's time goes. Both sides have Python's bytecode cached, and the
harness its ceilings.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from harness.config.points import points_of
from harness.pipeline.run import Pipeline
from harness.report.formats import markdown_table
from harness.system.folders import cache_folder
from harness.system.observer import Observer

SEVEN = "sweep=catalogue", "task=rmsnorm,swiglu,softmax,cross_entropy,topk,gemm,attention"
# A compile that takes longer did not come from the cache.
CACHED_S = 4


def timed(command: list[object], **variables: object) -> tuple[str, float]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables |= {"PYTHONPATH": path, "PYTHONPYCACHEPREFIX": cache_folder() / "bytecode"}
    env = os.environ | {name: str(value) for name, value in variables.items()}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.monotonic()
    done = subprocess.run([sys.executable, *command], env=env, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode(), time.monotonic() - started


def harness(incumbent: str, cache: Path) -> tuple[list[dict], float]:
    words = "-m", *SEVEN, f"incumbent={incumbent}", "experiment=speed", "--json"
    printed, seconds = timed(["-m", "harness", *words], HARNESS_CACHE=cache)
    runs = [json.loads(line) for line in printed.splitlines()]
    print(f"{incumbent}: {seconds:.1f} s, {[run['tags']['tier'] for run in runs]}", flush=True)
    return runs, seconds


def recipe(runs: list[dict], folder: Path) -> float:
    seconds = []
    for params in (run["params"] for run in runs):
        shape = {key[6:]: json.loads(v) for key, v in params.items() if key.startswith("shape.")}
        command = [ROOT / "scripts/benchmarks/recipe.py", params["task"], json.dumps(shape)]
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "t"}
        seconds.append(timed(command, **caches)[1])
    print(f"recipe: {sum(seconds):.1f} s, {[round(each, 1) for each in seconds]}", flush=True)
    return sum(seconds)


def compare() -> None:
    runs, warm_s = harness("all", cache_folder())
    compiles = [s for run in runs for key, s in run["metrics"].items() if key.endswith("compile_s")]
    if max(compiles) > CACHED_S:
        runs, warm_s = harness("all", cache_folder())
    with tempfile.TemporaryDirectory() as name:
        for kept in ("ceilings", "bytecode"):
            Path(name, kept).symlink_to(cache_folder() / kept)
        _, cold_s = harness("quick", Path(name))
        theirs = [recipe(runs, Path(name)) for _ in range(2)]
    cases = zip(("Empty, `quick`", "Warm, `all`"), (cold_s, warm_s), theirs, strict=True)
    rows = [
        [case, f"{ours:.1f}", f"{other:.1f}", f"{ours / other:.2f}"] for case, ours, other in cases
    ]
    print(runs[0]["params"]["device"])
    print(markdown_table(["compile caches", "harness s", "recipe s", "ratio"], rows))


class Stopwatch(Observer):
    def __init__(self) -> None:
        self.marks: list[tuple[str, float]] = []

    def step(self, text: str) -> None:
        self.marks.append((text, time.monotonic()))


def steps(words: list[str]) -> None:
    watch, spent = Stopwatch(), Counter[str]()
    watch.step("composing")
    points, pipeline = points_of(words or SEVEN, multirun=True), Pipeline(watch)
    for point in points:
        pipeline.run(point)
    watch.step("")
    for (doing, start), (_, end) in itertools.pairwise(watch.marks):
        spent[doing] += end - start
    rows = [[doing, f"{s:.2f}"] for doing, s in spent.most_common() if s > 0.05]
    print(markdown_table(["step", "s"], [*rows, ["all", f"{spent.total():.2f}"]]))


if __name__ == "__main__":
    steps(sys.argv[2:]) if sys.argv[1:2] == ["steps"] else compare()
