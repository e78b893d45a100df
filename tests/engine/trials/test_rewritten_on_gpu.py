"""The parts of `rewritten` that only a GPU has."""

import pytest

from tests.engine.trials.test_rewritten import SPECS

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CHAIN = """
del work
def make_inputs(n, *, dtype, device):
    return torch.randn(8, 256), torch.randn(40, 256, 256) / 16, torch.zeros(1)
def reference(x, weights, calls):
    calls += 1
    for each in weights:
        x = (x @ each).tanh()
    return x * calls
"""
CONVOLUTION = """
del work
def make_inputs(n, *, dtype, device):
    return torch.randn(8, 16, 64, 64), torch.randn(32, 16, 3, 3)
def reference(x, w):
    assert not torch.backends.cudnn.benchmark
    return torch.conv2d(x, w).relu()
"""


def test_a_launch_bound_task_is_also_timed_as_a_graph_that_copies_nothing(cli, task_file):
    run = cli(*task_file(CHAIN), "incumbent=[eager,rewritten]", "--json").run
    assert run["tags"]["rewritten.graph.status"] == "ok"
    assert run["metrics"]["rewritten.graph.kernels"] == run["metrics"]["eager.kernels"]


def test_cudnns_search_is_timed_and_left_off_for_the_others(cli, task_file):
    tags = cli(*task_file(CONVOLUTION), "incumbent=[rewritten,eager]", "--json").run["tags"]
    names = "rewritten.search", "rewritten.channels_last", "eager"
    assert [tags[f"{name}.status"] for name in names] == ["ok"] * 3


def test_quick_does_not_tune_fp32_products_that_cannot_win(cli):
    [window] = [each for each in SPECS if each.stem == "window"]
    words = "task=file", f"task.path={window}", "task.shape.batch=1", "task.floor_us=10"
    tags = cli(*words, "incumbent=quick", "--json").run["tags"]
    assert (tags["best"], tags["max_autotune.status"]) == ("rewritten", "skipped")
    assert "fp32 products have a floor" in tags["max_autotune.reason"]
