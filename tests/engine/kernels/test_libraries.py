"""Kernel libraries: what a task is found to be, and what becomes of one that fits it."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from harness.engine.kernels import libraries
from harness.engine.kernels.guessing.guesses import _gated_delta, guesses_for
from harness.engine.kernels.guessing.matching import clues_of, first_match
from harness.engine.kernels.libraries import library_named, library_names
from harness.engine.tasks.loading import load_task
from harness.engine.timing.devices import open_device
from harness.engine.trials.bench import Bench
from harness.engine.trials.log import TrialLog
from tests.engine.kernels.library_cases import CASES, NEAR_MISSES, task_text
from tests.inline import spec_for
from tests.kit import ROOT

ADAPTER = """
import importlib, os, torch
from harness.engine.kernels.libraries import Library
from harness.engine.graph.patterns._operation import OperationKernel
from tests.engine.graph.paged_kernel import KERNEL
class Anywhere(Library):
    def runs_on(self, device): return True
def softmax(x, dim): return importlib.import_module("{0}").softmax(x)
KERNELS = {{"softmax": OperationKernel(softmax), {1}}}
LIBRARY = Anywhere("{0}-wheel", "{0}", range(0), KERNELS, "its plan")
"""
MODULES = {
    "good": "import torch\nsoftmax = lambda x: x.softmax(-1)",
    "askew": "softmax = lambda x: x.softmax(0)",
    "dying": "import os\nos.abort()",
    "absent": None,
}
COMMANDS = """
import contextlib, io, json
from harness.cli.main import main
def harness(line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(line.split())
    return out.getvalue()
def run(line): return json.loads(harness(f"{line} hardware=cpu timer.max_s=0.01 --json"))
slow = "task=file task.path=mine.py task.floor_us=1"
found = {"all": run(f"{slow} incumbent=[eager,libraries]"), "torch": run(f"{slow} incumbent=eager")}
found["shown"] = harness(f"show {found['all']['run_id']}")
found["compared"] = harness(f"compare {found['torch']['run_id']} {found['all']['run_id']}")
found["t4"] = run("task=file task.path=mine.py task.floor_us=1e9 incumbent=[eager,absent]")
found["own"] = run(f"{slow} incumbent=askew incumbent.extra.askew=good:softmax")
found["paged"] = run("task=paged_decode task.shape={batch:3,seq_kv:40} incumbent=[good,dying]")
print(json.dumps(found))
"""
SLOW_SOFTMAX = """
def make_inputs(n, *, dtype, device): return (torch.randn(16, n),)
def reference(x):
    time.sleep(0.01)
    return x.softmax(-1)
"""


def operation_of(words, cache):
    spec, device = spec_for(words, cache), open_device("cpu")
    with torch.no_grad():
        task = load_task(spec, cache, device.torch_device)
        problem = Bench(TrialLog([].append), task, spec, device).problem()
        clues = clues_of(problem.recorded.graph, problem.inputs, problem.forms())
        tried = guesses_for(clues)
        match = first_match(tried, problem.inputs, problem.forms(), problem.accepts)
    return match and match.guess.name


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_whole_task_is_known_by_its_answer_too(task_file, tmp_path, case):
    assert operation_of(task_file(task_text(*CASES[case])), tmp_path) == CASES[case][2]


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_does_not_give_an_operations_answer(task_file, tmp_path, case):
    assert operation_of(task_file(task_text(*NEAR_MISSES[case])), tmp_path) is None


def test_each_library_is_a_choice_and_is_in_the_environment():
    packages = yaml.safe_load((ROOT / "conf/env/libraries.yaml").read_text())["packages"]
    expected = {library_named(name).package for name in library_names()}
    assert {each.partition("==")[0] for each in packages} == {*expected, "nvidia-cutlass-dsl"}
    assert all((ROOT / f"conf/incumbent/{name}.yaml").exists() for name in library_names())


def test_on_a_cpu_only_a_library_that_is_asked_for_has_a_row(trial):
    words = "task=softmax", "task.shape.rows=4"
    tags = trial(*words, "incumbent=[eager,libraries,liger]").tags
    assert tags["liger.reason"] == "it does not run on this device"
    assert not {"quack.status", "untried"} & set(tags)


@pytest.mark.slow
def test_a_library_takes_one_file_and_can_harm_only_its_own_row(move_to, task_file):
    move_to(".")
    for name in ("harness", "conf", "tests"):
        shutil.copytree(ROOT / name, name)
    for name, text in MODULES.items():
        adapter = ADAPTER.format(name, "'attention': KERNEL" if name == "good" else "")
        Path(f"harness/engine/kernels/libraries/{name}.py").write_text(adapter)
        Path(f"conf/incumbent/{name}.yaml").write_text(f"names: [{name}]")
        if text:
            Path(f"site/{name}-1.5.dist-info").mkdir(parents=True)
            Path(f"site/{name}.py").write_text(text)
            Path(f"site/{name}-1.5.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.5")
            Path(f"site/{name}-1.5.dist-info/top_level.txt").write_text(name)
    task_file(SLOW_SOFTMAX)
    variables = os.environ | {"PYTHONPATH": f"{Path.cwd()}:{Path.cwd() / 'site'}"}
    found = json.loads(subprocess.check_output([sys.executable, "-c", COMMANDS], env=variables))

    tags, metrics = found["all"]["tags"], found["all"]["metrics"]
    statuses = [tags[f"{name}.status"] for name in MODULES]
    assert statuses == ["ok", "wrong", "failed", "skipped"]
    assert (tags["best"], tags["torch_best"], tags["untried"]) == ("good", "eager", "absent")
    assert (tags["good.version"], tags["dying.version"]) == ("good 1.5", "dying 1.5")
    assert metrics["torch_headroom"] == metrics["eager.time_us"] > metrics["headroom"]
    assert "upper_bound" in tags["caveats"]
    assert "pip install absent-wheel" in " ".join(found["shown"].split())
    assert "only the new run timed good" in " ".join(found["compared"].split())
    tags = found["t4"]["tags"]
    assert (tags["untried"], "upper_bound" in tags["caveats"]) == ("absent", False)
    assert found["own"]["tags"]["askew.status"] == "ok"
    tags = found["paged"]["tags"]
    assert (tags["good.status"], tags["good.untimed"]) == ("ok", "its plan")
    assert tags["dying.reason"] == "it has no kernel for this task"


def test_flashinfers_gated_delta_gets_the_forms_that_its_manual_asks_for(monkeypatch):
    """Its stand-in follows that manual: packed sequences, the decay itself, states as [V, K]."""

    def rule(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens):
        out, states = torch.empty_like(v), initial_state.clone()
        for state, (start, end) in zip(states, itertools.pairwise(cu_seqlens), strict=True):
            for at in range(start, end):
                state *= g[at, :, None, None]
                left = v[at] - torch.einsum("hvk,hk->hv", state, k[at])
                state += torch.einsum("h,hv,hk->hvk", beta[at], left, k[at])
                out[at] = scale * torch.einsum("hvk,hk->hv", state, q[at])
        return out, states

    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(chunk_gated_delta_rule=rule))
    q, k, v = torch.randn(3, 2, 5, 3, 4)
    operands = q, k, v, -torch.rand(2, 5, 3), torch.rand(2, 5, 3), 0.5, torch.randn(2, 3, 4, 4)
    given = library_named("flashinfer").kernels["gated_delta"].call(*operands)
    torch.testing.assert_close(given, _gated_delta(*operands), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("major", "is_untried"), [(9, True), (8, False)])
def test_a_kernel_that_no_adapter_calls_leaves_the_headroom_a_bound(
    trial, monkeypatch, major, is_untried
):
    monkeypatch.setattr(libraries, "card_major", lambda: major)
    monkeypatch.setattr(libraries.Library, "runs_on", lambda *_: True)
    shape = "task.shape={tokens:32,experts:4,k:2,hidden:32,inner:16}"
    tags = trial("task=moe", shape, "task.dtype=fp32", "incumbent=[eager,flashinfer]").tags
    assert ("flashinfer_cutlass_fused_moe" in tags.get("untried", "")) == is_untried
    assert ("cannot call" in tags.get("flashinfer_cutlass_fused_moe.reason", "")) == is_untried
    assert ("upper_bound" in tags["caveats"]) == is_untried
