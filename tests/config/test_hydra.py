"""Habits from Hydra, with its real plug-ins."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.kit import BRIEF, mlflow_client

NIGHT = """
# @package _global_
defaults:
  - override /task: gemm
  - override /hardware: b200
task: {shape: {m: 64, n: "${task.shape.m}"}}
experiment: nightly
label: ${hydra:runtime.choices.task}
"""
GRID = """
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task.shape.m: 1,2
"""
TUNABLE = """
import time
def run(x, delay):
    time.sleep(delay / 1000)
    return x * (2 if delay else 3)
"""
NOTING = """
def reference(x):
    if not x.is_meta:
        started = time.time()
        time.sleep(0.05)
        print(os.getsid(0), started, time.time(), file=open(LOG, "a"))
    return x * 2
"""


@pytest.fixture
def night():
    def write(more=""):
        Path("conf/experiment").mkdir(parents=True, exist_ok=True)
        Path("conf/experiment/night.yaml").write_text(NIGHT + more, encoding="utf-8-sig")
        return "--config-dir", "conf", "+experiment=night"

    return write


def test_an_experiment_file_sets_groups_and_keys_and_what_is_typed_wins(cli, night):
    run = cli(*night(), "task.shape.m=32", "hardware=h100_sxm", "--json").run
    expected = {"task": "gemm", "shape.n": "32", "hardware": "h100_sxm", "label": "gemm"}
    assert run["params"].items() >= expected.items()
    assert cli("runs", "--experiment", "nightly", "--json").run == run
    assert cli(*night(), "experiment=other").status == 0
    assert cli("--config-dir", "conf", "+experiment=nigt").refused("night")


def test_an_experiment_file_may_hold_a_sweep(cli, night):
    assert [run["params"]["shape.n"] for run in cli(*night(GRID), "--json").lines] == ["1", "2"]


def test_without_experiment_files_the_plus_still_names_mlflows_experiment_and_says_so(cli):
    assert "only names MLflow's experiment" in cli("+experiment=night", "hardware=b200").err
    assert len(cli("runs", "--experiment", "night", "--json").lines) == 1


def test_cfg_prints_yaml_as_hydra_does(bare, night):
    def shown(*words):
        return yaml.safe_load(bare(*night(), *words).out)

    assert shown("--cfg", "job")["task"]["shape"]["n"] == "${task.shape.m}"
    assert shown("env.torch=2.10", "--cfg", "job", "--resolve", "-p", "env")["torch"] == "2.10"
    assert shown("--cfg", "job", "--resolve", "--package", "task.shape") == {"m": 64, "n": 64}
    assert list(shown("--cfg", "hydra")) == ["hydra"]
    assert shown("-c", "all")["hydra"]["runtime"]["choices"]["task"] == "gemm"
    assert bare("--resolve").refused("--cfg job")


def test_info_and_version(bare):
    assert "task/softmax" in bare("task=softmax", "--info", "defaults").out
    assert "Hydra 1.3" in bare("--version").out


@pytest.mark.slow
def test_bash_completes_a_choice():
    script = """
    eval "$(harness -sc install=bash)"
    COMP_LINE="harness task=soft" COMP_POINT=17 COMP_CWORD=1; COMP_WORDS=(harness task=soft)
    hydra_bash_completion; echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    said = subprocess.check_output(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, text=True
    )
    assert said.split()[-1].endswith("softmax")


@pytest.mark.slow
def test_optuna_tunes_a_candidate_and_passes_over_a_wrong_one(judge, cli):
    pytest.importorskip("optuna")
    search = "-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_trials=9"
    runs = judge(TUNABLE, *search, "candidate.args.delay=0,1,40", "timer.calls=2").lines
    [parent] = {run["tags"]["sweep"] for run in runs}
    statuses = {r["params"]["candidate.args.delay"]: r["tags"]["candidate.status"] for r in runs}
    assert statuses == {"0": "wrong", "1": "ok", "40": "ok"}
    assert mlflow_client().get_run(parent).info.status == "FINISHED"
    [best] = [line for line in cli("show", parent).out.splitlines() if line.startswith("Best")]
    assert "candidate.args.delay=1," in best
    assert cli(f"resume={parent}").refused("is a search")


@pytest.mark.slow
def test_optuna_is_told_each_shapes_headroom(quick, task_file):
    optuna = pytest.importorskip("optuna")
    told = []
    search = (
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=3",
        "task.shape.n=int(interval(8,4096))",
    )
    with pytest.MonkeyPatch.context() as patch:
        tell = optuna.Study.tell

        def noting(study, **given):
            told.append((study.direction.name, *given["values"]))
            return tell(study, **given)

        patch.setattr(optuna.Study, "tell", noting)
        runs = quick("-m", *task_file(), *search).lines
    assert told == [("MAXIMIZE", run["metrics"]["headroom"]) for run in runs]
    assert len(runs) == 3


@pytest.mark.slow
def test_joblibs_jobs_take_turns_on_the_device(cli, task_file, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    task = task_file(f"LOG = {str(tmp_path / 'calls')!r}{NOTING}")
    done = cli("-m", "hydra/launcher=joblib", *task, *BRIEF, "seed=range(6)", "--json")
    assert [run["params"]["seed"] for run in done.lines] == list("012345"), done.err
    calls = [line.split() for line in Path("calls").read_text().splitlines()]
    assert len({parent for parent, _, _ in calls}) == 2
    spans = sorted((float(start), float(end)) for _, start, end in calls)
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("hydra/launcher=rocket", "unknown launcher"),
        ("hydra/sweeper=rocket seed=1,2", "unknown sweeper"),
        ("hydra.sweeper.n_trials=3", "goes with hydra/sweeper"),
        ("hydra/sweeper=optuna", "nothing to search"),
    ],
)
def test_a_plugin_that_cannot_run_is_refused(cli, words, said):
    assert cli("-m", "hardware=b200", *words.split()).refused(said)
