"""What docs/development.md says of adding a pattern, on that page's own example."""

import re
import sys

import pytest
import torch

from harness.engine.graph import patterns
from harness.engine.graph.patterns._operation import OperationKernel
from harness.engine.kernels import offers
from harness.engine.kernels.libraries import Library
from harness.engine.tasks.loading import load_task
from harness.engine.timing.devices import open_device
from harness.engine.trials.bench import Bench
from harness.engine.trials.log import TrialLog
from harness.engine.trials.survey import cut_model
from tests.inline import spec_for
from tests.kit import ROOT, spec_of

TASK = """
del work
def make_inputs(n, *, dtype, device): return (torch.randn(8, 16),)
def reference(x): return x.exp().log1p()
"""


@pytest.fixture(autouse=True)
def _one_new_file(tmp_path, monkeypatch):
    page = (ROOT / "docs/development.md").read_text()
    [source] = re.findall(r'```python\n(""".*?softplus.*?)```', page, re.DOTALL)
    (tmp_path / "added").mkdir()
    (tmp_path / "added/softplus.py").write_text(source)
    monkeypatch.setattr(patterns, "__path__", [*patterns.__path__, str(tmp_path / "added")])
    yield
    sys.modules.pop(f"{patterns.__name__}.softplus", None)


def test_it_reaches_the_counter_and_the_rewriter(trial, task_file):
    run = trial(*task_file(TASK), "incumbent=rewritten")
    assert run.metrics["flops"] == 3 * 8 * 16  # as written, it has two for each element
    assert run.tags["patterns"] == run.tags["rewritten.patterns"] == "softplus"
    assert run.tags["rewritten.softplus.status"] == "ok"


def test_it_reaches_the_cutter():
    x = torch.randn(8, 8)
    cut = cut_model(lambda x: (x @ x).exp().log1p(), (x,), spec_of(), has_tf32=False)
    assert [each.region.name for each in cut.regions] == ["product_1", "softplus_1"]


def test_it_reaches_a_library(task_file, tmp_path, monkeypatch):
    class Anywhere(Library):
        def runs_on(self, device):
            return True

    calls = []
    kernel = OperationKernel(lambda x: calls.append(x.shape) or torch.nn.functional.softplus(x))
    library = Anywhere("soft", "soft", range(0), {"softplus": kernel})
    monkeypatch.setattr(offers, "library_named", lambda name: library)
    spec, device = spec_for(task_file(TASK), tmp_path), open_device("cpu")
    bench = Bench(TrialLog([].append), load_task(spec, tmp_path, device.torch_device), spec, device)
    bench.check(offers.Offers(bench.problem(), needs_gradient=False).of("soft").build())
    assert (bench.correct["soft"].call_name, bench.correct["soft"].is_guess) == ("softplus", False)
    assert calls[0] == (8, 16)
