"""A user's own incumbents, through the command line and real workers."""

import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from harness.engine.kernels import challengers

pytestmark = pytest.mark.slow

DOUBLE = "def double(x):\n    return x + x\n"
SLOW = "import time\ndef reference(x):\n    time.sleep(0.02)\n    return 2 * x\n"


def write(folder=".", **texts):
    Path(folder).mkdir(exist_ok=True)
    for name, text in texts.items():
        Path(folder, f"{name}.py").write_text(text)


def said(outcome):
    return " ".join(outcome.out.split())


def test_the_best_of_all_sets_the_tier_and_torch_keeps_a_verdict_of_its_own(quick, cli, task_file):
    write(own=DOUBLE)
    run = quick(*task_file(SLOW), "incumbent.extra.mine=own.py:double").run
    metrics, tags, floor_us = run["metrics"], run["tags"], run["metrics"]["floor_us"]
    assert (tags["best"], tags["torch_best"], tags["torch_tier"]) == ("mine", "eager", "T1")
    assert metrics["headroom"] == pytest.approx(metrics["mine.time_us"] / floor_us)
    assert metrics["torch_headroom"] == pytest.approx(metrics["eager.time_us"] / floor_us)
    assert run["params"]["incumbent.extra.mine"] == f"{Path.cwd()}/own.py:double"
    assert "Torch alone T1, headroom" in said(cli("show", run["run_id"]))


def test_without_one_the_two_verdicts_are_the_same(trial, task_file):
    run = trial(*task_file(), "incumbent=eager")
    assert (run.metrics["torch_headroom"], run.tags["torch_tier"]) == (run.headroom, run.tier)


def test_each_that_goes_wrong_costs_its_own_row_alone(quick, task_file):
    write(
        good=DOUBLE,
        wrong="def run(x):\n    return 3 * x\n",
        dies="import os\ndef run(x):\n    os._exit(3)\n",
        once="calls = []\ndef run(x):\n    calls.append(1)\n    return (1 + len(calls)) * x\n",
        patches="import torch\ntorch.Tensor.addcmul = None\nrun = lambda x: 2 * x\n",
        later="run = lambda x: x.addcmul(x, x.new_ones(1))\n",
    )
    names = ",".join(f"{each}:{each}.py" for each in ("patches", "later", "wrong", "dies", "once"))
    run = quick(*task_file(), f"incumbent.extra={{{names},typo:good.py:dubble}}").run
    statuses = {key[:-7]: text for key, text in run["tags"].items() if key.endswith(".status")}
    assert statuses == {
        **dict.fromkeys(["eager", "patches", "later"], "ok"),
        **dict.fromkeys(["wrong", "once"], "wrong"),
        **dict.fromkeys(["dies", "typo"], "failed"),
    }
    assert "It has: double" in run["tags"]["typo.reason"]
    assert "incumbent_failed" in run["tags"]["caveats"]


def test_one_that_works_in_place_is_checked_on_the_inputs_as_they_were(quick, task_file):
    write(own="def run(x):\n    x.numpy()[:] *= 2\n    return x\n")
    run = quick(*task_file(), "incumbent=mine", "incumbent.extra.mine=own.py").run
    assert run["tags"]["mine.status"] == "ok"
    assert "eager.status" not in run["tags"]
    assert "torch_tier" not in run["tags"]


def test_a_task_and_a_kernel_may_each_have_their_own_helpers(quick, task_file):
    write(helpers="TIMES = 1\n")
    write(
        "lib", helpers="TIMES = 2\n", own="from helpers import TIMES\nrun = lambda x: TIMES * x\n"
    )
    task = task_file("import helpers\nreference = lambda x: 2 * helpers.TIMES * x\n")
    assert quick(*task, "incumbent.extra.mine=lib/own.py").run["tags"]["mine.status"] == "ok"


def test_an_installed_function_has_its_version_and_its_gradient(quick, task_file):
    task = *task_file("reference = lambda x: x.clamp(min=0)\n"), "task.backward=true"
    tags = quick(*task, "incumbent.extra.relu=torch.nn.functional:relu").run["tags"]
    assert (tags["relu.status"], tags["relu.version"]) == ("ok", f"torch {version('torch')}")


@pytest.mark.parametrize(("reference", "dot"), [("lib/own.py:double", ""), ("lib.own:double", ".")])
def test_a_replay_runs_the_stored_code(quick, cli, task_file, reference, dot):
    write("lib", own=f"from {dot}adding import double\n", adding=DOUBLE)
    first = quick(*task_file(), f"incumbent.extra.mine={reference}").run
    shutil.rmtree("lib")
    again = cli("replay", first["run_id"], "incumbent=[eager,mine]", "--json").run
    assert again["tags"]["mine.status"] == "ok"
    assert again["tags"]["mine.sha256"] == first["tags"]["mine.sha256"]


def test_a_replay_can_swap_one_or_leave_it_out_and_says_so(quick, cli, task_file):
    write(own=DOUBLE)
    first = quick(*task_file(SLOW), "incumbent.extra.mine=own.py:double").run["run_id"]
    write(own="def double(x):\n    return 2 * x\n")
    swapped = cli("replay", first, "incumbent.extra.mine=own.py:double")
    assert "The code of mine differs" in said(swapped)
    without = said(cli("replay", first, "incumbent.extra.mine=null"))
    assert "incumbents differ: only the old run timed mine. That is no change in speed." in without
    assert "broken" not in without


def test_someone_elses_needs_trust(quick, cli, move_to):
    write(own="import torch\nrun = lambda x: torch.softmax(x, -1)\n")
    run = quick("task=softmax", "task.shape={rows:4,cols:64}", "incumbent.extra.mine=own.py").run
    archive = Path.cwd() / "run.zip"
    assert cli("export", archive, run["run_id"]).status == 0
    move_to("elsewhere")
    assert cli("import", archive).status == 0
    refused = cli("replay", run["run_id"])
    assert refused.status == 2
    assert "--trust" in refused.err
    assert "torch.softmax(x, -1)" in refused.out + refused.err


def test_a_sweep_over_files_and_a_gate_take_it_too(quick, task_file):
    write("own", a="run = lambda x: 2 * x\n", b="run = lambda x: x + x\n")
    gated = "incumbent=none", "candidate.path=own/a.py", "gate=incumbent"
    runs = quick("-m", *task_file(), "incumbent.extra.mine=own/*.py", *gated).lines
    assert len({run["tags"]["mine.sha256"] for run in runs}) == 2
    for metrics in (run["metrics"] for run in runs):
        assert metrics["gate.reference_us"] == metrics["mine.time_us"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("eager=own.py", "uses the name eager"),
        ("Candidate=own.py", "uses the name Candidate"),
        ("2x=own.py", "is not a name"),
        ("a.b=own.py", "is not a name"),
        ("mine=", "is empty"),
        ("mine=gone.py:run", "gone.py"),
        ("mine=nowhere.module:run", "has no nowhere"),
    ],
)
def test_a_bad_one_is_refused(quick, task_file, typed, words):
    write(own=DOUBLE)
    assert quick(*task_file(), f"incumbent.extra.{typed}").refused(words)


@pytest.mark.parametrize("hardware", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_triton_kernel_is_timed_and_claims_no_traffic(quick, hardware):
    kernel = Path(challengers.__file__).with_name("rmsnorm.py")
    task = "task=rmsnorm", "task.shape={rows:4,cols:64}", "task.dtype=fp32"
    metrics = quick(*task, f"hardware={hardware}", f"incumbent.extra.mine={kernel}").run["metrics"]
    assert metrics["mine.time_us"] > 0
    assert metrics["mine.compile_s"] > 0
    assert "mine.bytes" not in metrics
