"""Every test gets a home and a folder of its own. They share caches and warm parents."""

import fcntl
import functools
import gc
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

from harness.cli.main import main
from harness.core.request import Request, TimerSettings
from harness.tracking.connection import MLFLOW_DEFAULTS, connect, import_mlflow
from tests.kit import QUICK, TASK, UNFLUSHED
from tests.selection import pytest_collection_modifyitems  # noqa: F401

os.environ.update(MLFLOW_DEFAULTS)
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["HARNESS_DEBUG"] = "1"  # a fault in reading a graph is an error, and no mere warning
# Tests run side by side, and torch's threads would spin while they wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
# Inductor would otherwise try out each of the CPU's vector instructions, for each empty cache.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
# A full collection over torch's and MLflow's modules takes half a second, and finds nothing there.
gc.set_threshold(100_000, 20, 100)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def run(self):
        assert len(self.lines) == 1, self.err
        return self.lines[0]

    def refused(self, *words):
        """Whether this was bad input, explained briefly and with these words."""
        message = self.err[self.err.find("error: ") :]
        brief = "Traceback" not in self.err and len(message.splitlines()) <= 2 and not self.out
        return self.status == 2 and brief and all(word in message for word in words)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Gives the folder of a name, which `fill` has filled once for all of xdist's processes."""
    base = tmp_path_factory.getbasetemp()
    common = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder_of(name, fill):
        folder, done = common / name, common / f"{name}.done"
        with FileLock(common / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def shared(tmp_path_factory, once):
    """This process's cache and locks. Compiled code and a GPU's ceilings are common to all."""
    folder = tmp_path_factory.mktemp("shared")
    (folder / "cache").mkdir()
    (folder / "cache/compiled").symlink_to(once("compiled", lambda _: None))
    if torch.cuda.device_count():
        shutil.copytree(once("calibrated", calibrate) / "ceilings", folder / "cache/ceilings")
    return folder


def calibrate(cache):
    """Measures the GPU's ceilings while all tests wait, since those of a busy GPU are not kept."""
    own = {"HARNESS_CACHE": str(cache), "HARNESS_HOME": str(cache / "home")}
    command = sys.executable, "-m", "harness", "calibrate"
    subprocess.run(command, env=os.environ | own, cwd=Path(__file__).parents[1], check=True)
    (cache / "ceilings").mkdir(exist_ok=True)


@pytest.fixture(scope="session")
def empty_home(once):
    """Creating a store takes seconds, and copying one does not."""
    import_mlflow()
    from mlflow.store.db import utils

    # For each store that it opens, MLflow would load all its migrations to find the newest.
    utils._get_latest_schema_revision = functools.cache(utils._get_latest_schema_revision)
    return once("empty-home", connect)


@pytest.fixture(autouse=True)
def _apart(shared, tmp_path, monkeypatch):
    # Inductor and the builders of extensions set variables, and each new set of those would start
    # another warm parent.
    with mock.patch.dict(os.environ):
        os.environ.update(HARNESS_CACHE=str(shared / "cache"), HARNESS_LOCKS=str(shared / "locks"))
        os.environ.pop("HARNESS_HOME", None)
        monkeypatch.chdir(tmp_path)
        yield
        monkeypatch.undo()


@pytest.fixture(autouse=True)
def _turn_on_the_gpu(request, once):
    """Makes a test marked `gpu(alone=True)` wait until no other test uses the GPU."""
    if not (mark := request.node.get_closest_marker("gpu")):
        yield
        return
    with (once("turns", lambda _: None) / "gpu").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if mark.kwargs.get("alone") else fcntl.LOCK_SH)
        yield
        fcntl.flock(file, fcntl.LOCK_UN)  # a forked process may keep the file open


@pytest.fixture(autouse=True)
def _brief_bench(request, monkeypatch):
    """A CPU's times never settle, so each `harness.bench` would sample for two seconds."""
    if not request.node.get_closest_marker("gpu"):
        brief = functools.partial(Request, timer=TimerSettings(max_s=0.02))
        monkeypatch.setattr("harness.pipeline.bench.Request", brief)


@pytest.fixture
def move_to(empty_home, tmp_path, monkeypatch):
    """Goes to a folder whose home has an empty store."""

    def move(name):
        if not (tmp_path / name / ".harness").exists():
            shutil.copytree(empty_home, tmp_path / name / ".harness")
        monkeypatch.chdir(tmp_path / name)
        return tmp_path / name

    return move


@pytest.fixture
def bare(capsys):
    """The command line, in a folder without a home."""

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def cli(bare, move_to):
    move_to(".")
    return bare


@pytest.fixture
def quick(cli):
    """A short eager measurement as JSON, on the CPU unless it names hardware=auto."""

    def run(*words):
        timer = () if "hardware=auto" in words else UNFLUSHED
        return cli(*QUICK, *timer, *words, "--json")

    return run


@pytest.fixture
def trial(tmp_path):
    """Describes and measures a task in this process, and gives its Run. Nothing is logged."""
    from harness.engine.tasks.footprint import Footprint
    from tests.inline import run_inline

    footprint = Footprint()
    yield lambda *words: run_inline(words, tmp_path / "cache")
    footprint.erase()


@pytest.fixture
def judge(quick, task_file):
    """Judges a kernel's text on the task that doubles a vector, without incumbents."""

    def run(text, *words, task="", name="kernel.py"):
        Path(name.partition(":")[0]).write_text(text, encoding="utf-8")
        return quick(*task_file(task), "incumbent=none", f"candidate.path={name}", *words)

    return run


@pytest.fixture
def task_file(tmp_path):
    """Writes a small task, with `more` replacing any of its parts, and gives its overrides."""

    def write(more="", name="mine.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(TASK + more, encoding="utf-8")
        return "task=file", f"task.path={tmp_path / name}"

    return write


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not shutil.which("chromedriver"):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    options.add_argument("--window-size=2400,1200")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as opened:
        yield opened


# A point waits while the file `hold-N` exists, and fails while `break-N` does.
STEERED = """
def make_inputs(n, *, dtype, device):
    if device.type != "meta":
        with open("seen", "a") as file:
            print(n, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
        while os.path.exists(f"hold-{n}"):
            time.sleep(0.02)
        assert not os.path.exists(f"break-{n}")
    return (torch.randn(n, dtype=dtype, device=device),)
"""


@pytest.fixture
def steered(task_file):
    return task_file(STEERED)


@pytest.fixture
def seen():
    """For each point that has begun: its n, its worker's id, and the GPUs that it could see."""
    return lambda: (
        [line.split() for line in Path("seen").read_text().splitlines()]
        if Path("seen").exists()
        else []
    )
