"""Reads what a release offers to other people's programs, through its public interface alone.

`python surface.py FOLDER`, with a release on PYTHONPATH, writes that release's record there.
"""

import contextlib
import inspect
import io
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import harness
from harness.cli.main import main  # the `harness` program

FILES = {
    "double.py": """\
import torch
SHAPE = {"n": 256}
def make_inputs(n, *, dtype, device): return (torch.randn(n, n, dtype=dtype, device=device),)
def reference(x): return x @ x
def library(x): return torch.mm(x, x)
""",
    "kernel.py": "def run(x, scale=1): return x @ x * scale\n",
}
CPU = "hardware=cpu timer.max_s=0.01"
OWN = f"task=file task.path=double.py task.shape.n=32 {CPU}"
# Between them they log every kind of run. LAST stands for the first run of the line before.
COMMAND_LINES = {
    "timed": f"task=softmax task.shape.rows=8 {CPU} incumbent=[eager,library] label=timed",
    "compared": "compare LAST LAST",
    "settings": f"{OWN} incumbent=eager seed=3 repeats=2 cache=cold timeout_s=99 timer=loop "
    "timer.calls=2 check.rtol=0.1 check.atol=0.1 task.allow_tf32=false task.floor_us=1 "
    "env.inductor.max_fusion_size=9 hardware.link_gbps=9 label=settings",
    "judged": f"{OWN} incumbent=eager candidate=kernel.py:run candidate.args.scale=1 "
    "gate.reference_us=5e6 gate.tolerance=2 label=judged",
    "table": "table LAST",
    "grade": "grade",
    "projected": "task=gemm hardware=b200 task.backward=true label=projected",
    "swept": f"-m {OWN} incumbent=eager task.shape.n=8,0 label=swept",
    "replayed": "replay LAST",
    "audited": "audit double.py --log",
    "roofline": "roofline --flops=1e9 --bytes=1e6 --time-us=9 --hardware=h200",
    "ceilings": "roofline --hardware=h200",
    "tasks": "tasks",
    "doctor": "doctor",
    "listed": "runs",
}
# Whether these are logged depends on the noise, or on the store.
BY_CHANCE = re.compile(r"(^|\.)(why|recovered_pct)$")


def output_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(list(words))
    return printed.getvalue()


def lines_of(*words):
    return [json.loads(line) for line in output_of(*words, "--json").splitlines()]


def flags():
    """By command. The main job has no name."""
    commands = re.findall(r"^  (\w+) ", output_of("--help").partition("commands:")[2], re.MULTILINE)
    found = {}
    for command in ["", *commands]:
        options = output_of(*command.split(), "--help").partition("options:")[2].partition("\n\n")
        found[command] = sorted(set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", options[0], re.M)))
    return found


def settings(*overrides):
    """Each dotted key with its value."""

    def flat(section, prefix):
        for key, value in section.items():
            if isinstance(value, dict) and value:
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(flat(lines_of(*overrides, "--cfg")[0], ""))


def python_interface():
    functions = {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(getattr(harness, name)).parameters.values()
        ]
        for name in harness.__all__
        if name != "BadInput"
    }
    return {"functions": functions, "Run": [n for n in dir(harness.Run()) if n[0] != "_"]}


def logged_names():
    """Runs every command line in the current folder."""
    for name, text in FILES.items():
        Path(name).write_text(text)
    found, last = {}, ""
    for title, line in COMMAND_LINES.items():
        runs = lines_of(*line.replace("LAST", last).split())
        last = runs[0]["run_id"] or last
        found[title] = {
            kind: sorted({key for run in runs for key in run[kind] if not BY_CHANCE.search(key)})
            for kind in ("params", "metrics", "tags")
        }
    return found


def _choices():
    conf = Path(harness.__file__).parents[1] / "conf"
    listed = [f"{path.parent.name}={path.stem}" for path in sorted(conf.glob("*/*.yaml"))]
    cards = (conf.parent / "harness").rglob("datasheets.csv")
    names = [row.partition(",")[0] for row in next(cards).read_text().splitlines()[1:]]
    return [*listed, *(f"hardware={name}" for name in [*names, "h200_classic"])]


def record(folder):
    os.chdir(tempfile.mkdtemp())
    surface = {
        "flags": flags(),
        "settings": settings(),
        "choices": _choices(),
        "python": python_interface(),
        "logged": logged_names(),
        "stored": lines_of("runs"),
        "columns": list(harness.load_runs().columns),
    }
    folder.mkdir(exist_ok=True)
    (folder / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")
    output_of("export", str(folder / "export.zip"))
    shutil.make_archive(str(folder / "home"), "zip", ".harness")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
