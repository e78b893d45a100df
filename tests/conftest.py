"""Every test gets a home and a folder of its own. They share caches and warm parents."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.tracking.connection import MLFLOW_DEFAULTS, connect
from tests.kit import QUICK, TASK
from tests.selection import pytest_collection_modifyitems  # noqa: F401

os.environ.update(MLFLOW_DEFAULTS)
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Tests run side by side, and torch's threads would spin while they wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
# Inductor would otherwise try out each of the CPU's vector instructions, for each empty cache.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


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
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    connect(folder / "empty-home")  # creating a store takes seconds, and copying one does not
    # So does a first compile, so all of xdist's processes use one cache for that.
    base = tmp_path_factory.getbasetemp()
    compiled = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    compiled.mkdir(exist_ok=True)
    (folder / "cache").mkdir()
    (folder / "cache/compiled").symlink_to(compiled)
    return folder


@pytest.fixture(autouse=True)
def _apart(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(shared / "cache"))
    monkeypatch.setenv("HARNESS_LOCKS", str(shared / "locks"))
    monkeypatch.delenv("HARNESS_HOME", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def move_to(shared, tmp_path, monkeypatch):
    """Goes to a folder whose home has an empty store."""

    def move(name):
        if not (tmp_path / name / ".harness").exists():
            shutil.copytree(shared / "empty-home", tmp_path / name / ".harness")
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
        # The usual timer spends most of a small task's run on flushing the CPU's cache.
        timer = () if "hardware=auto" in words else ("timer=best_of", "timer.warmup=1")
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
