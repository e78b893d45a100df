"""`harness apply` and `harness.apply`, as a person uses them."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness.core.regions import KernelUse, ModelTime
from harness.pipeline import apply
from tests.cli.test_rank import BRIEF, MODEL, NORM, by_region, imported, parent_of
from tests.engine.swapping.models import WIDTH, Block, rms, use_of
from tests.kit import mlflow_client

pytestmark = pytest.mark.slow
LIVE = {"incumbent": "eager", "timer": {"max_s": 0.01}}


@pytest.fixture
def ranked(cli, once, move_to):
    """The regions of a model's ranking, in a copy of its home."""

    def fill(folder):
        (folder / "model.py").write_text(MODEL)
        (folder / "norm.py").write_text(NORM)
        home = move_to("first") / ".harness"
        assert cli("rank", "task=file", f"task.path={folder / 'model.py'}", *BRIEF).status == 0
        shutil.copytree(home, folder / ".harness")
        move_to(".")

    shutil.copytree(once("ranked", fill), ".", dirs_exist_ok=True)
    return by_region(cli("show", "latest", "--json"))


@pytest.fixture
def timed(monkeypatch):
    """Stands in for the worker that times the model, with these times by form."""

    def given(**times_us):
        use = KernelUse("norm_1", "norm.py", {"model.py:1": 1}, 1, 0, (), ())
        times = {
            name: ModelTime(name, reason=us)
            if isinstance(us, str)
            else ModelTime(name, us, error=0.125, uses=(use,) if "kernels" in name else ())
            for name, us in times_us.items()
        }
        monkeypatch.setattr(apply, "applied_times", lambda *_, **__: times)

    given(eager=100, compiled=80, kernels=70, plain=81)
    return given


def test_a_kernel_that_is_right_alone_and_wrong_in_the_model_is_not_applied(cli, ranked):
    Path("once.py").write_text(
        "import torch.nn.functional as F\n"
        "def run(x, weight, bias):\n"
        "    return F.layer_norm(x, [32], weight, bias) * (1 if bias.any() else 1.01)\n"
    )
    done = cli("apply", "latest", "norm_1=once.py")
    assert (done.status, Path("fast_model").exists()) == (1, False)
    assert "the kernel for norm_1 gave way at [64, 32], [32], [32], its result has" in done.err


@pytest.mark.parametrize(
    ("times_us", "flags", "applied_us", "said"),
    [
        ({"plain": 81}, (False, True), 81, "No kernel adds to what torch.compile gains"),
        ({"plain": 120}, (False, False), 100, "Nothing was faster than eager"),
        ({"compiled_graph": 40, "plain_graph": 40.5}, (True, True), 40.5, "with CUDA graphs gains"),
        ({"compiled_graph": "it syncs", "plain": 81}, (False, True), 81, "CUDA graphs: it syncs"),
    ],
)
def test_the_fastest_form_is_shipped_and_named(
    cli, ranked, timed, times_us, flags, applied_us, said
):
    timed(eager=100, compiled=80, **times_us)
    assert said in " ".join(cli("apply", "latest").out.split())
    written = Path("fast_model/__init__.py").read_text()
    assert ("GRAPH = True" in written, "COMPILED = True" in written) == flags
    assert parent_of(ranked).data.metrics["applied_us"] == applied_us


def test_a_ranking_that_was_stopped_is_applied_with_a_warning(cli, ranked, timed):
    assert "Stopped" not in cli("apply", "latest").err
    ranking = parent_of(ranked).info.run_id
    mlflow_client().log_metric(ranking, "planned_points", 99)
    mlflow_client().set_tag(ranking, "error", "stopped")
    done = cli("apply", ranking)
    assert (done.status, f"Stopped after {len(ranked)} of 99" in done.err) == (0, True)


def test_a_named_kernel_that_is_slower_is_shipped_and_said_to_be(cli, ranked, timed):
    timed(eager=100, compiled=80, kernels=90)
    assert "Plain torch.compile is faster" in cli("apply", "latest", "norm_1=norm.py:run").out
    assert "kernels/norm_1/norm.py:run" in Path("fast_model/__init__.py").read_text()


def test_only_files_that_apply_wrote_and_nobody_edited_are_replaced(cli, ranked, timed):
    ranking, out = parent_of(ranked).info.run_id, Path("fast_model")
    kernel, notes = out / "kernels/norm_1/norm.py", out / "regions/notes.py"
    assert cli("apply", ranking, "norm_1=norm.py:run").status == 0
    notes.write_text("mine")
    assert cli("apply", ranking).status == 0
    assert (kernel.exists(), notes.read_text()) == (False, "mine")

    assert cli("apply", ranking, "norm_1=norm.py:run").status == 0
    kernel.write_text(edited := f"{NORM}# tuned\n")
    assert cli("apply", ranking, "norm_1=norm.py:run").refused("norm.py has been edited")
    assert cli("apply", ranking, f"norm_1={kernel}:run").status == 0
    kernel.write_text(edited := f"{edited}# again\n")
    assert cli("apply", ranking).status == 0
    assert kernel.read_text() == edited
    assert cli("apply", ranking, "norm_1=norm.py:run").refused("was not written by apply")


def test_a_live_model_is_checked_timed_and_returned_with_its_kernel(cli, capsys):
    model, x = nn.Sequential(Block(), nn.BatchNorm1d(8)), torch.randn(2, 8, WIDTH)
    plain, ranking = copy.deepcopy(model), harness.rank(model, x, **LIVE).attrs["run_id"]
    random_state = torch.get_rng_state()
    assert harness.apply(ranking, model, kwargs={"input": x}, kernels={"norm_1": rms}) is model
    said = capsys.readouterr().out
    assert all(each in said for each in ("torch.compile", "95% interval", "Right, at"))
    assert torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x))
    assert use_of(model, "norm_1").calls == 1
    assert mlflow_client().get_run(ranking).data.metrics["applied_us"] > 0

    with pytest.raises(harness.BadInput, match="cannot be written into a package"):
        harness.apply(ranking, plain, x, kernels={"norm_1": lambda x, weight: x}, out="fast")
    with pytest.raises(harness.BadInput, match="the kernel for norm_1 gave way"):
        harness.apply(ranking, plain, x, kernels={"norm_1": lambda x, weight: x})
    assert "forward" not in vars(plain)


def test_the_package_of_a_live_ranking_is_untimed_and_serves_any_model(cli, monkeypatch):
    Path("mine.py").write_text(
        "import torch.nn.functional as F\n"
        "def run(x, weight):\n"
        "    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)\n"
    )
    model, x = Block(), torch.randn(2, 8, WIDTH)
    ranking = harness.rank(model, x, **LIVE).attrs["run_id"]
    assert "Not timed" in cli("apply", ranking, "norm_1=mine.py").out
    package, expected = imported("fast_model", monkeypatch), model(x, scale=2.0)
    torch.testing.assert_close(package.accelerate(model)(x, scale=2.0), expected)
    assert "forward" not in vars(model)
    assert package.optimize(model) is model
    torch.testing.assert_close(model(x, scale=2.0), expected)
    assert "has run 1 times" in model.forward.report()
    with pytest.raises(harness.BadInput, match="needs the model or function"):
        package.accelerate()
