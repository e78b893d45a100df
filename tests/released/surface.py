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
MODEL = """\
import torch
from torch import nn
rows = 64
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(32) + 0.5)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32, bias=False)
        self.norm = nn.LayerNorm(32)
    def forward(self, x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale
        return self.norm(self.down(nn.functional.silu(self.up(x))))
def get_inputs(): return [torch.randn(rows, 32)]
def get_init_inputs(): return []
"""
# For rankings, leaderboards, histories and `bench`, which 28df350 did not have.
LATER_FILES = {
    "model.py": MODEL,
    "norm.py": "import torch\ndef run(x, weight, bias):\n"
    "    return torch.layer_norm(x, [32], weight, bias)\n",
    "tasks/double.py": FILES["double.py"],
    "entrants/right/double.py": FILES["kernel.py"],
    "entrants/wrong/double.py": "def run(x): return x + x\n",
    "sleeper.py": """\
import time, torch
SHAPE = {"n": 8}
def make_inputs(n, *, dtype, device): return (torch.randn(n, dtype=dtype, device=device),)
def reference(x):
    time.sleep(float(open("delay").read()))
    return x * 2
""",
}
RANK = f"rank task=file task.path=model.py {CPU}"
BRIEF = "incumbent=eager timer=best_of timer.warmup=1 timer.calls=2"
# Whether these are logged depends on the noise, on the store, or on the shell's variables.
BY_CHANCE = re.compile(r"(^|\.)(why|recovered_pct)$|^variable\.")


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


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def names_in(runs):
    return {
        kind: sorted({key for run in runs for key in run[kind] if not BY_CHANCE.search(key)})
        for kind in ("params", "metrics", "tags")
    }


def logged_names():
    """Runs every command line in the current folder."""
    write(FILES)
    found, last = {}, ""
    for title, line in COMMAND_LINES.items():
        runs = lines_of(*line.replace("LAST", last).split())
        last = runs[0]["run_id"] or last
        found[title] = names_in(runs)
    return found


def ranking_names():
    """Ranks and applies a model. A region's name is no part of this, since cuts may change."""
    write(LATER_FILES)
    return {
        "regions": names_in(lines_of(*f"{RANK} {BRIEF} label=ranked".split())),
        "applied": names_in(lines_of("apply", "latest", "--out", "plain_model")),
        "projected": names_in(
            lines_of("rank", "task=file", "task.path=model.py", "hardware=b200", "label=floors")
        ),
    }


def leaderboard_names():
    write(LATER_FILES)
    line = f"leaderboard tasks entrants task.shape.n=32 {CPU} incumbent=eager --out board"
    entrants = lines_of(*line.split())
    board = json.loads(Path("board/leaderboard.json").read_text())
    return {
        "entrants": names_in(entrants),
        "points": names_in(lines_of("show", entrants[0]["tags"]["leaderboard"])),
        "files": sorted(path.name for path in Path("board").iterdir()),
        "csv": Path("board/leaderboard.csv").read_text().splitlines()[0].split(","),
        "json": list(board),
        "json_entrant": list(board["entrants"][0]),
        "json_task": list(board["entrants"][0]["tasks"]["double"]),
    }


def history_names():
    write(LATER_FILES)
    for night, delay_s in enumerate((0.01, 0.01, 0.3, 0.3)):
        Path("delay").write_text(str(delay_s))
        task = "task=file task.path=sleeper.py experiment=nightly"
        lines_of(*f"{task} {CPU} {BRIEF} tags.commit=c{night}".split())
    return {
        "steps": names_in(lines_of("history", "--experiment", "nightly")),
        "columns": list(harness.history("nightly").columns),
    }


def live_names():
    """Measures a function and a model of this process."""
    import torch

    x = torch.randn(32, 32)
    run = harness.bench(torch.mm, x, x, reference=torch.matmul, log=True)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32))
    frame = harness.rank(model, x, incumbent="eager", timer={"max_s": 0.01}, label="live")
    return {
        "bench": names_in([vars(run)]),
        "columns": [name for name in frame.columns if not BY_CHANCE.search(name)],
        "attrs": sorted(frame.attrs),
    }


LATER_JOBS = {
    "rank": ranking_names,
    "leaderboard": leaderboard_names,
    "history": history_names,
    "live": live_names,
}


def _write_package(folder):
    """Keeps a package from `apply`, with a kernel of the user's, beside the model's file.

    The model is large enough here for another incumbent to beat eager.
    """
    line = f"{RANK} task.shape.rows=32768 timer.max_s=0.3 incumbent=[eager,rewritten,compile]"
    [norm] = [
        run
        for run in lines_of(*line.split(), "label=applied")
        if run["tags"].get("modules") == "norm"
    ]
    lines_of(
        "apply", "latest", f"{norm['params']['region']}=norm.py:run", "--out", "kept/fast_model"
    )
    shutil.copy("model.py", "kept")
    shutil.make_archive(str(folder / "package"), "zip", "kept")


def _choices():
    conf = Path(harness.__file__).parents[1] / "conf"
    listed = [f"{path.parent.name}={path.stem}" for path in sorted(conf.glob("*/*.yaml"))]
    cards = (conf.parent / "harness").rglob("datasheets.csv")
    names = [row.partition(",")[0] for row in next(cards).read_text().splitlines()[1:]]
    return [*listed, *(f"hardware={name}" for name in [*names, "h200_classic"])]


def record(folder):
    os.chdir(tempfile.mkdtemp())
    folder.mkdir(exist_ok=True)
    surface = {
        "flags": flags(),
        "settings": settings(),
        "choices": _choices(),
        "python": python_interface(),
        "logged": logged_names(),
        "columns": [name for name in harness.load_runs().columns if name[:9] != "variable."],
        "later": {job: names() for job, names in LATER_JOBS.items()},
    }
    _write_package(folder)
    surface["stored"] = lines_of("runs")
    (folder / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")
    output_of("export", str(folder / "export.zip"))
    shutil.make_archive(str(folder / "home"), "xztar", ".harness")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
