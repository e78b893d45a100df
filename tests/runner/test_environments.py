"""Other interpreters, and environments built by uv from an index of tiny wheels."""

import importlib.metadata
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from tests.kit import TINY, lean_python

pytestmark = pytest.mark.slow

TORCH = torch.__version__.partition("+")[0]
SITE = Path(torch.__file__).parents[1]


def renamed(package, version):
    """The real package under another version, which is all that a test can afford to install."""
    return f"""
import importlib.machinery, importlib.util, site, sys
site.addsitedir({str(SITE)!r})
spec = importlib.machinery.PathFinder.find_spec({package!r}, [{str(SITE)!r}])
real = sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(real)
real.__version__ = type(real.__version__)({version!r})
"""


def publish(index, name, version, code="", requires=""):
    stem = f"{name.replace('-', '_')}-{version}"
    path = index / name / f"{stem}-py3-none-any.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        if code:
            wheel.writestr(f"{name}/__init__.py", code)
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    links = (f'<a href="{each.name}">{each.name}</a>' for each in path.parent.glob("*.whl"))
    (path.parent / "index.html").write_text("".join(links))
    return path


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    needs = "Requires-Dist: triton==3.4.0\n"
    publish(folder, "torch", "2.10.3", renamed("torch", "2.10.3"), needs)
    publish(folder, "torch", "2.9.0", renamed("torch", "2.8.0"))
    for version in ("3.4.0", "3.5.0"):
        publish(folder, "triton", version, renamed("triton", version))
    for name in ("numpy", "setuptools", "nvidia-ml-py"):
        publish(folder, name, "1.0")
    publish(folder, "sizes", "1.0", "N = 77", "Requires-Dist: torch\n")
    return f"env.index_url={folder.as_uri()}"


def test_a_worker_needs_nothing_but_torch(quick, task_file, monkeypatch):
    lean_python("lean")
    monkeypatch.setenv("PYTHONPATH", str(SITE))  # which would hand it the launcher's packages
    more = "import importlib.util\nassert not importlib.util.find_spec('mlflow')\n"
    run = quick(*task_file(more), "env.python=lean").run
    assert (run["tags"]["status"], run["params"]["torch"]) == ("ok", torch.__version__)
    assert "triton" not in run["params"]


def test_variables_reach_the_worker_before_torch_does(quick, task_file):
    more = 'SHAPE = {"n": 100 + torch.get_num_threads()}\n'
    run = quick(*task_file(more), "env.vars.OMP_NUM_THREADS=2", "hardware=b200").run
    assert (run["params"]["shape.n"], run["params"]["env.vars.OMP_NUM_THREADS"]) == ("102", "2")


def test_the_installed_version_needs_no_build(quick):
    assert quick(*TINY, f"env.torch={TORCH}", "env.index_url=file:///nowhere").status == 0


def test_packages_are_added_to_the_installed_torch(quick, task_file, index):
    words = *task_file('import sizes\nSHAPE = {"n": sizes.N}\n'), "env.packages=[sizes==1.0]", index
    first, second = quick(*words), quick(*words)
    assert (first.run["params"]["shape.n"], first.run["params"]["torch"]) == (
        "77",
        torch.__version__,
    )
    assert "installing" in first.err
    assert "installing" not in second.err


def test_another_torch_is_built_compared_and_restored_by_a_replay(cli, quick, index):
    swept = quick("-m", *TINY, f"env.torch={TORCH},2.10", index)
    assert [(run["params"]["torch"], run["params"]["triton"]) for run in swept.lines] == [
        (torch.__version__, importlib.metadata.version("triton")),
        ("2.10.3", "3.4.0"),
    ]
    assert len({run["metrics"]["floor_us"] for run in swept.lines}) == 1
    usual, other = (run["run_id"] for run in swept.lines)
    assert cli("compare", "--by", "torch", "--json").run["tags"]["baseline"] == usual
    assert cli("replay", other, "--json").run["params"]["torch"] == "2.10.3"
    assert (
        cli("replay", other, "env.torch=null", "--json").run["params"]["torch"] == torch.__version__
    )


def test_a_replay_rebuilds_the_torch_of_an_interpreter_that_is_gone(cli, quick, index):
    venv.create("old", symlinks=True)
    [packages] = Path("old").glob("lib/*/site-packages")
    (packages / "torch.py").write_text(renamed("torch", "2.10.3"))
    (packages / "triton.py").write_text(renamed("triton", "3.5.0"))
    run_id = quick(*TINY, "env.python=old", index).run["run_id"]
    Path("old/bin/python").unlink()
    done = cli("replay", run_id, "--json")
    # This torch asks for Triton 3.4.0, and is overruled.
    assert (done.run["params"]["torch"], done.run["params"]["triton"]) == ("2.10.3", "3.5.0")
    assert "is gone" in done.err


def test_a_version_other_than_the_one_asked_for_is_an_error(quick, index):
    assert quick(*TINY, "env.torch=2.9.0", index).refused("env.torch is 2.9.0", "torch 2.8.0")
    assert quick(*TINY, "env.torch=2.9.0", f"env.python={sys.executable}").refused(TORCH)


def test_an_environment_that_cannot_be_had_is_refused(quick, index):
    assert quick(*TINY, "env.torch=2.99", index).refused("cannot build", "torch==2.99")
    assert quick(*TINY, "env.python=nowhere/python").refused("no program at")
    venv.create("empty", symlinks=True)
    assert quick(*TINY, "env.python=empty").refused("No module named 'torch'")
