"""Tasks that can be gamed are found, and their sound neighbours are left alone."""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from harness.engine.quality.flaws import flaws_of
from harness.engine.tasks.catalogue import catalogue_names
from harness.engine.tasks.loading import load_task
from harness.engine.tasks.task import Task
from tests.engine.tasks.test_catalogue import small
from tests.inline import spec_for
from tests.kit import spec_of

CPU = torch.device("cpu")
GROUPED = """
import torch
batch, features, groups = 4096, 16384, 1024
class Model(torch.nn.Sequential):
    def __init__(self, features):
        super().__init__(torch.nn.Linear(features, features), torch.nn.GroupNorm(groups, features))
def get_inputs(): return [torch.rand(batch, features)]
def get_init_inputs(): return [features]
"""
POSITIVE = """
del work
SHAPE = {"n": 2**32}
def make_inputs(n, *, dtype, device): return (torch.rand(n),)
reference = torch.relu
"""


def causal(a, b):
    return (a @ b).masked_fill(torch.ones(32, 32).tril() == 0, -torch.inf)


@pytest.mark.parametrize(
    ("reference", "draw", "flaws"),
    [
        (lambda a, b: (a * b).softmax(-1).sum(-1), torch.randn, "constant"),
        (lambda a, b: F.layer_norm(a + b, [32]).mean(-1), torch.randn, "constant"),
        (lambda a, b: a + b, torch.ones, "constant"),
        (lambda a, b: a + 1e-9 * b, torch.randn, "identity unused_input"),
        (lambda a, b: a.exp() + torch.zeros_like(b), torch.randn, "unused_input"),
        (lambda a, b: a.log() * b, torch.randn, "not_finite"),
        (lambda a, b: torch.where(a > 0, a, b) * b, torch.rand, "one_sided"),
        (lambda a, b: (a @ b).clamp(min=0), torch.rand, "one_sided"),
        (lambda a, b: (2 * (a @ b) + a[0]).mean(1), torch.randn, "reducible"),
        (lambda a, b: (a @ b).diagonal().exp(), torch.randn, "reducible"),
        (lambda a, b: a @ b @ a[:, :2], torch.randn, "reducible"),
        (lambda a, b: (a @ b, a + b)[1], torch.randn, "reducible"),
        (lambda a, b: (a - b).relu().relu(), torch.rand, ""),
        (lambda a, b: (a @ b).tanh().sum(1), torch.randn, ""),
        (lambda a, b: (a @ b * b).sum(1), torch.randn, ""),
        (lambda a, b: ((a @ b).view(32, 4, 8) * b[:, :4, None]).sum(1), torch.randn, ""),
        (lambda a, b: a @ b @ a, torch.randn, ""),
        (lambda a, b: F.dropout(a) + b, torch.randn, ""),
        (causal, torch.randn, ""),
    ],
)
def test_each_flaw_is_found_and_nothing_else(reference, draw, flaws):
    task = Task({}, lambda dtype, device: (draw(32, 32), draw(32, 32)), reference)
    spec = dataclasses.replace(spec_of(), shape={}, dtype="fp32")
    assert list(flaws_of(task, spec, CPU)) == flaws.split()


@pytest.mark.parametrize("name", catalogue_names())
def test_no_built_in_task_has_a_flaw(name, tmp_path):
    spec = spec_for(small(name), tmp_path)
    found = flaws_of(dataclasses.replace(load_task(spec, tmp_path, CPU), slices=None), spec, CPU)
    # A kernel may take from a tensor the lengths that the reference is given as numbers.
    twice = name in ("grouped_gemm", "paged_decode", "ragged_prefill")
    assert list(found) == ["unused_input"] * twice


@pytest.mark.slow
def test_an_audit_shrinks_a_task_without_changing_its_meaning(bare, task_file):
    task_file(POSITIVE, "tasks/positive.py")
    task_file("def reference(x): os._exit(1) if x.device.type == 'cpu' else x", "tasks/dies.py")
    Path("tasks/grouped.py").write_text(GROUPED)
    done = bare("audit", "tasks", "--quality", "--json")
    tags = {line["params"]["task"]: line["tags"] for line in done.lines}
    assert (tags["positive"]["flaws"], done.status) == ("identity,one_sided", 0)
    assert not {"flaws", "flaws.unsearched"} & set(tags["grouped"])
    assert (tags["dies"]["size"], "flaws.unsearched" in tags["dies"]) == ("too_small", True)
    done = bare("audit", "tasks", "positive", "--quality", "--check")
    assert ("1 of 1 task can be gamed" in done.out, done.status) == (True, 1)


def test_a_candidates_run_names_the_flaw(judge):
    tags = judge("run = lambda x: x", "task.shape.n=64", task=POSITIVE).run["tags"]
    assert (tags["candidate.status"], tags["flaws"]) == ("ok", "identity,one_sided")
    assert {"task_identity", "task_one_sided"} <= set(tags["caveats"].split(","))
