"""Times whole commands on seven tasks, beside the classic recipe.

    python scripts/benchmarks speed [steps [OVERRIDE ...]]

The recipe runs as one process for each task. Both sides have Python's bytecode cached, and the
harness its ceilings. `steps` only shows where one command's time goes.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import FOLDER, SEVEN_TASKS
from benchmarks.launching import Line, lines_in, timed, timed_python
from harness.config.points import points_of
from harness.pipeline.run import Pipeline
from harness.report.formats import markdown_table
from harness.system.folders import cache_folder
from harness.system.observer import Observer

# A compile that takes longer did not come from the cache.
CACHED_S = 4


def harness(incumbent: str, cache: Path) -> tuple[list[Line], float]:
    words = "-m", *SEVEN_TASKS, f"incumbent={incumbent}", "experiment=speed", "--json"
    printed, seconds = timed(*words, variables={"HARNESS_CACHE": cache})
    runs = lines_in(printed)
    print(f"{incumbent}: {seconds:.1f} s, {[run['tags']['tier'] for run in runs]}", flush=True)
    return runs, seconds


def recipe(runs: list[Line], folder: Path) -> float:
    seconds = []
    for params in (run["params"] for run in runs):
        shape = {key[6:]: json.loads(v) for key, v in params.items() if key.startswith("shape.")}
        command = [FOLDER / "recipe.py", params["task"], json.dumps(shape)]
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "t"}
        seconds.append(timed_python(*command, variables=caches)[1])
    print(f"recipe: {sum(seconds):.1f} s, {[round(each, 1) for each in seconds]}", flush=True)
    return sum(seconds)


def compare() -> None:
    os.environ["PYTHONPYCACHEPREFIX"] = str(cache_folder() / "bytecode")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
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


def steps(*words: str) -> None:
    watch, spent = Stopwatch(), Counter[str]()
    watch.step("composing")
    points, pipeline = points_of(words or SEVEN_TASKS, multirun=True), Pipeline(watch)
    for point in points:
        pipeline.run(point)
    watch.step("")
    for (doing, start), (_, end) in itertools.pairwise(watch.marks):
        spent[doing] += end - start
    rows = [[doing, f"{s:.2f}"] for doing, s in spent.most_common() if s > 0.05]
    print(markdown_table(["step", "s"], [*rows, ["all", f"{spent.total():.2f}"]]))


def main(*words: str) -> None:
    if not words:
        compare()
    elif words[0] == "steps":
        steps(*words[1:])
    else:
        sys.exit(__doc__)
