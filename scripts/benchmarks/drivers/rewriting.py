"""Sets `rewritten` beside hand-written torch, kernel libraries and cuDNN's search.

python scripts/benchmarks rewriting specs [SPEC ...] [OVERRIDE ...]
python scripts/benchmarks rewriting serving FLASHINFER_TRACE/definitions
python scripts/benchmarks rewriting searched KERNELBENCH_PROBLEM.py ...
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import FOLDER
from benchmarks.launching import Line, harness, has_times, swept
from benchmarks.printing import table
from benchmarks.serving import write_tasks
from benchmarks.spec_commands import STANDARD, runs_of_specs
from harness.core.figures import times

INCUMBENTS = "[eager,rewritten]"
SERVING = "incumbent=[eager,rewritten,libraries]"
SEARCHING = "\ntorch.backends.cudnn.benchmark = True\nModelNew = Model\n"


def beside(name: str, run: Line) -> list[str]:
    """Returns a row with torch's best time over the time of `name`."""
    metrics = run["metrics"]
    other_us = metrics[f"{name}.time_us"]
    return [*figures(run), f"{other_us:,.0f}", f"{torch_us(run) / other_us:.2f}"]


def torch_us(run: Line) -> float:
    return run["metrics"][f"{run['tags']['torch_best']}.time_us"]


def figures(run: Line) -> list[str]:
    metrics, tags = run["metrics"], run["tags"]
    us = [f"{each:,.0f}" for each in (metrics["floor_us"], metrics["eager.time_us"], torch_us(run))]
    best = tags.get(f"{tags['torch_best']}.backend", tags["torch_best"])
    return [run["params"]["task"], *us, best, headroom(run, "torch_headroom"), tags["torch_tier"]]


def headroom(run: Line, metric: str) -> str:
    return ("at most " if "untried" in run["tags"] else "") + times(run["metrics"][metric])


HEADERS = "task|floor µs|eager µs|best µs|by|headroom|tier"


def specs(*words: str) -> None:
    runs = runs_of_specs(FOLDER / "specs", INCUMBENTS, words)
    rows = [beside(STANDARD, run) for run in runs.values() if has_times(run, "eager", STANDARD)]
    table(f"{HEADERS}|by hand µs|ratio", rows)


def serving(definitions: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = write_tasks(Path(definitions), Path(folder))
        runs = swept((["task=file", f"task.path={path}"] for path in paths), SERVING)
    rows = [[*figures(run), *after_libraries(run)] for run in runs if has_times(run, "eager")]
    table(f"{HEADERS}|best µs|by|headroom|tier", rows)


def after_libraries(run: Line) -> list[str]:
    metrics, tags = run["metrics"], run["tags"]
    return [f"{metrics['time_us']:,.0f}", tags["best"], headroom(run, "headroom"), tags["tier"]]


def searched(*problems: str) -> None:
    """Times each problem beside itself in a process that has cudnn.benchmark on throughout."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for path in map(Path, problems):
            candidate = Path(folder, path.name)
            candidate.write_text(path.read_text() + SEARCHING)
            task = "task=file", f"task.path={path}", f"incumbent={INCUMBENTS}"
            rows.append(beside("candidate", *harness(*task, f"candidate.path={candidate}")))
    table(f"{HEADERS}|searched µs|ratio", rows)


def main(section: str, *words: str) -> None:
    sections = {each.__name__: each for each in (specs, serving, searched)}
    if section not in sections:
        sys.exit(__doc__)
    sections[section](*words)
