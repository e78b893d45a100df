"""What several test files build on."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

from harness.core.ceilings import Ceilings
from harness.core.device import DeviceInfo, Platform
from harness.core.measurement import Measurement, Outcome, Timing, Trial
from harness.core.request import Request, TaskRequest
from harness.core.spec import Sources, Spec
from harness.core.work import Work

ROOT = Path(__file__).parents[1]
QUICK = "hardware=cpu", "incumbent=eager", "timer.max_s=0.01"
# The usual timer spends most of a small task's run on flushing the CPU's cache.
UNFLUSHED = "timer=best_of", "timer.warmup=1"
BRIEF = "hardware=cpu", "incumbent=eager", *UNFLUSHED
TINY = "task=softmax", "task.shape.rows=8", "task.shape.cols=64"

TASK = """\
import os, time, torch
SHAPE = {"n": 1024}
DTYPE = "fp32"
def make_inputs(n, *, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)
def reference(x):
    return x * 2
def work(n, *, dtype):
    return {"vector_flops": n, "bytes": 2 * n * dtype.itemsize}
"""
# Takes as long as the file `delay` in the current folder says, in seconds.
SLEEPER = """
def reference(x):
    time.sleep(float(open("delay").read()))
    return x * 2
"""

# 1 TB/s, so a task that moves 1e8 bytes has a floor of 100 µs.
CEILINGS = Ceilings("card", "measured", {"read": 1e12}, {"bf16": 1e14, "fp32": 1e13}, 5e10)


def spec_of(work=None):
    request = Request(task=TaskRequest(name="made_up"))
    return Spec(request, Sources("made_up.py", {}), "bf16", {"n": 1}, work or Work(bytes=1e8))


def timed(name, us, **more):
    return Outcome(name, "ok", timing=Timing((us,) * 10, **more))


def measurement_of(*trials, kind="cuda", identity="one", timer="trace"):
    """Each trial is a list of outcomes."""
    device = DeviceInfo(kind, "card", identity, 10**11, 10**7, 100, ("bf16", "fp32"), "sm_90")
    platform = Platform(device, {"python": "3.12.0", "torch": "2.13.0"})
    return Measurement(platform, CEILINGS, tuple(Trial(tuple(each), timer) for each in trials))


def start(*words, **options):
    """The command line in a process of its own."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    # A shell's background job inherits an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-m", "harness", *map(str, words)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **options)


def lean_python(folder):
    """An interpreter that has torch, what torch depends on, and nothing else."""
    venv.create(folder, symlinks=True)
    [packages] = Path(folder).glob("lib/*/site-packages")
    wanted = "torch functorch typing_extensions sympy mpmath networkx jinja2 markupsafe filelock"
    for entry in Path(importlib.util.find_spec("torch").origin).parents[1].iterdir():
        if entry.name.lower().startswith(
            (*wanted.split(), "fsspec", "nvidia", "setuptools", "_dist")
        ):
            (packages / entry.name).symlink_to(entry)
    # Inductor would precompile torch's headers for each such folder, at 150 MB and ten seconds.
    unprepared = "os.environ['TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS'] = '0'"
    (packages / "lean.pth").write_text(f"import os; {unprepared}\n")
    return Path(folder, "bin/python")


def eventually(condition, limit_s=90):
    deadline = time.monotonic() + limit_s
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def artifacts_of(run):
    return Path(".harness/journal", run["tags"]["journal_id"], "artifacts")


def mlflow_client():
    from harness.tracking.connection import connect

    return connect(Path(".harness").absolute())


GRADER = '''\
"""Scores a kernel in {unit}."""
import sys, math, torch
import only_in_the_container
GRADER_SHAPES: list = [(8, 2 * 32), [{rows}, 4096], (16, 64)]
def _elements(*sizes):
    return math.prod(sizes)
def canonical_work(rows, cols):
    return 2 * 2 * _elements(rows, cols)
def _mk(rows, cols, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    return (torch.randn(rows, cols, device="cuda", generator=generator).to(torch.bfloat16),)
def _ref(x):
    return x.float().softmax(-1).to(x.dtype)
def main():
    sys.exit("this grades a submission")
sys.meta_path.insert(0, None)
main()
'''


def write_grader(name, rows=32, unit="GB/s", more="", **saving):
    path = Path(name, "tests/verify_env.py")
    path.parent.mkdir(parents=True)
    path.write_text(GRADER.format(rows=rows, unit=unit) + more, **{"encoding": "utf-8"} | saving)
    return Path(name)
