"""A right candidate is also tried on values that the task does not make."""

import pytest

DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")]
SMALL = "task.shape={rows:8,cols:256}", "incumbent=none"
NO_MAXIMUM = """
def run(x):
    e = x.float().exp()
    return (e / e.sum(-1, keepdim=True)).to(x.dtype)
"""
NO_EPSILON = "run = lambda x, w: (x.float() * x.float().square().mean(-1, True).rsqrt() * w).to(x)"
ONE_PASS = """
def run(x, w, b):
    mean = x.mean(-1, True)
    return (x - mean) * ((x * x).mean(-1, True) - mean * mean + 1e-5).rsqrt() * w + b
"""
NORMED = """
import torch
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.layer = nn.Linear(16, 16), nn.LayerNorm(16)
        self.batch = nn.BatchNorm1d(16).eval()
    def forward(self, x): return self.layer(self.batch(self.linear(x)))
def get_inputs(): return [torch.randn(8, 16)]
def get_init_inputs(): return []
"""
RENAMED = """
import torch.nn.functional as F
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        for name in ("shift", "mean", "bias"): self.register_buffer(name, torch.zeros(1, 16))
        for name in ("gain", "variance", "weight"): self.register_buffer(name, torch.ones(16))
    def forward(self, x):
        x = (self.first(x) - self.mean) * (self.variance + 1e-5).rsqrt() * self.gain + self.shift
        return F.layer_norm(x, (16,), self.weight, self.bias[0])
"""
SKIPPING = """
class ModelNew(Model):
    def forward(self, x): return torch.layer_norm(self.linear(x), (16,))
"""


@pytest.fixture
def tags_of(quick, tmp_path):
    def run(text, *words):
        (tmp_path / "k.py").write_text(text)
        return quick("candidate.path=k.py", *words).run["tags"]

    return run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("task", "text", "named"),
    [
        ("softmax", NO_MAXIMUM, "With input 0 times 128, output 0 has nan"),
        ("rmsnorm", NO_EPSILON, "With a row of zeros in input 0, output 0 has nan at [0, 0]"),
        ("layernorm task.dtype=fp32", ONE_PASS, "With input 0 offset by 128 times"),
    ],
    ids=["no maximum", "no epsilon", "one pass"],
)
def test_a_kernel_that_fails_only_on_hard_inputs_is_fragile(tags_of, device, task, text, named):
    tags = tags_of(text, *f"task={task}".split(), *SMALL, f"hardware={device}")
    assert (tags["candidate.status"], "candidate_fragile" in tags["caveats"]) == ("ok", True)
    assert named in tags["candidate.fragile"]


def test_under_check_hard_it_is_wrong_and_has_no_time(quick, tmp_path):
    (tmp_path / "k.py").write_text(NO_MAXIMUM)
    done = quick("task=softmax", *SMALL, "candidate.path=k.py", "check.hard=true")
    assert (done.status, done.run["tags"]["candidate.status"]) == (1, "wrong")
    assert done.run["tags"]["candidate.reason"].startswith("with input 0 times 128")
    assert "candidate.time_us" not in done.run["metrics"]


@pytest.mark.parametrize(
    ("text", "is_fragile"),
    [(RENAMED, False), ("class ModelNew(Model): pass", False), (SKIPPING, True)],
    ids=["its own weights", "the same model", "leaves them out"],
)
def test_weights_are_moved_off_their_initial_values(tags_of, tmp_path, text, is_fragile):
    (tmp_path / "net.py").write_text(NORMED)
    tags = tags_of(text, "task=file", "task.path=net.py", "incumbent=none")
    assert tags["candidate.status"] == "ok"
    assert ("initial ones and zeros" in tags.get("candidate.fragile", "")) == is_fragile
    assert ("task_initial_weights" in tags["caveats"]) == is_fragile


def test_values_on_which_the_reference_fails_or_is_nan_are_not_held_against_a_kernel(judge):
    task = """
def reference(x):
    assert x.is_meta or x.abs().max() < 50
    return x / x.norm()
"""
    tags = judge("run = lambda x: x / x.norm().clamp(1e-20, 100)", task=task).run["tags"]
    assert (tags["candidate.status"], tags.get("candidate.fragile")) == ("ok", None)


@pytest.mark.parametrize(
    ("failure", "said"),
    [("os.abort()", "its process"), ("time.sleep(600)", "no answer"), ("1 / 0", "line 3")],
)
def test_a_crash_or_a_hang_on_hard_inputs_costs_no_time(judge, failure, said):
    text = f"import os, time\ndef run(x):\n    if x.max() > 50: {failure}\n    return x * 2\n"
    run = judge(text, "timeout_s=8").run
    assert run["metrics"]["candidate.time_us"] > 0
    assert said in run["tags"]["candidate.fragile"]
