"""Other interpreters, and environments built by uv from an index of tiny wheels."""

import dataclasses
import importlib.metadata
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from harness.runner.environments import Environment
from harness.system.folders import cache_folder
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
    publish(folder, "picky", "1.0", requires="Requires-Dist: torch<2.11\n")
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
    done = quick(*TINY, f"env.torch={TORCH}", "env.index_url=file:///nowhere")
    assert (done.status, "installing" in done.err, "offers no torch" in done.err) == (
        0,
        False,
        True,
    )


@pytest.mark.integration
def test_packages_are_added_to_the_installed_torch(quick, task_file, index):
    words = *task_file('import sizes\nSHAPE = {"n": sizes.N}\n'), "env.packages=[sizes==1.0]", index
    first, second = quick(*words), quick(*words)
    assert (first.run["params"]["shape.n"], first.run["params"]["torch"]) == (
        "77",
        torch.__version__,
    )
    assert "installing" in first.err
    assert "installing" not in second.err


@pytest.mark.integration
def test_another_torch_is_built_compared_and_restored_by_a_replay(cli, quick, index):
    swept = quick("-m", *TINY, f"env.torch={TORCH},2.10", index)
    assert [(run["params"]["torch"], run["params"]["triton"]) for run in swept.lines] == [
        (torch.__version__, importlib.metadata.version("triton")),
        ("2.10.3", "3.4.0"),
    ]
    assert len({run["metrics"]["floor_us"] for run in swept.lines}) == 1
    other = swept.lines[1]["run_id"]  # it ran last, and is the lower version
    assert cli("compare", "--by", "torch", "--json").run["tags"]["baseline"] == other
    assert cli("replay", other, "--json").run["params"]["torch"] == "2.10.3"
    assert (
        cli("replay", other, "env.torch=null", "--json").run["params"]["torch"] == torch.__version__
    )


@pytest.mark.integration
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


@pytest.mark.integration
def test_a_version_other_than_the_one_asked_for_is_an_error(quick, index):
    assert quick(*TINY, "env.torch=2.9.0", index).refused("env.torch is 2.9.0", "torch 2.8.0")
    assert quick(*TINY, "env.torch=2.9.0", f"env.python={sys.executable}").refused(TORCH)


@pytest.mark.integration
def test_an_environment_that_cannot_be_had_is_refused(quick, index):
    assert quick(*TINY, "env.torch=2.99", index).refused("cannot build", "torch==2.99")
    assert quick(*TINY, "env.python=nowhere/python").refused("no program at")
    venv.create("empty", symlinks=True)
    assert quick(*TINY, "env.python=empty").refused("No module named 'torch'")


@pytest.mark.integration
def test_torch_and_triton_may_be_asked_for_as_packages(quick, index):
    runs = quick("-m", *TINY, index, "env.packages=[triton==3.5.0],[torch==2.10.3]").lines
    seen = [(run["params"]["torch"], run["params"]["triton"]) for run in runs]
    assert seen == [(torch.__version__, "3.5.0"), ("2.10.3", "3.4.0")]


@pytest.mark.integration
def test_a_package_that_needs_another_torch_is_refused(quick, index):
    assert quick(*TINY, index, "env.packages=[picky]").refused(
        "picky requires torch<2.11", "env.torch"
    )


@pytest.mark.integration
def test_the_indexs_own_build_of_a_version_is_installed(quick, tmp_path):
    publish(tmp_path, "torch", f"{TORCH}+cu128", renamed("torch", f"{TORCH}+cu128"))
    for name in ("numpy", "setuptools", "nvidia-ml-py"):
        publish(tmp_path, name, "1.0")
    run = quick("hardware=b200", f"env.torch={TORCH}", f"env.index_url={tmp_path.as_uri()}").run
    assert run["params"]["torch"] == f"{TORCH}+cu128"


@pytest.mark.integration
def test_a_floating_request_tells_its_age_is_renewed_and_is_replayed_as_it_was(
    cli, quick, tmp_path
):
    publish(tmp_path, "nightly", "1.0")
    words = "hardware=b200", "env.packages=[nightly]", f"env.index_url={tmp_path.as_uri()}"
    first = quick(*words).run
    publish(tmp_path, "nightly", "2.0")
    [mark] = {each.resolve() for each in cache_folder().glob("environments/*/lib/*/*/nightly-*")}
    (mark.parents[3] / "built-on").write_text("2020-01-01")
    stale = quick(*words, "env.vars.AGAIN=1").run
    assert "chosen on 2020-01-01" in stale["tags"]["warnings"]
    runs = (
        first,
        stale,
        quick(*words, "env.renew=true").run,
        cli("replay", first["run_id"], "--json").run,
    )
    assert [run["params"]["package.nightly"] for run in runs] == ["1.0", "1.0", "2.0", "1.0"]


def test_an_environment_that_cannot_see_the_gpu_is_refused(quick, monkeypatch):
    lean_python("lean")
    seen = Environment.platform

    def with_a_gpu(self, kind, observer):
        found = seen(self, "cpu", observer)
        card = dataclasses.replace(found.device, kind="cuda", name="NVIDIA H200")
        return dataclasses.replace(found, device=card) if self.python == sys.executable else found

    monkeypatch.setattr(Environment, "platform", with_a_gpu)
    assert quick(*TINY, "hardware=auto", "env.python=lean").refused("cannot use NVIDIA H200")


def test_an_inherited_variable_that_moves_a_floor_is_logged(quick, monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    monkeypatch.setenv("CUDNN_VERSION", "9")
    params = quick("task=gemm", "task.dtype=fp32", "hardware=b200").run["params"]
    assert params["variable.TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "1"
    assert "variable.CUDNN_VERSION" not in params
