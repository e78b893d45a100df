"""The parts of `rewritten` that only a GPU has."""

import pytest

from tests.engine.trials.test_rewritten import ATTENTION, SPECS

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


def test_a_backend_that_refuses_the_inputs_is_skipped_without_torchs_warnings(cli, task_file):
    task = ATTENTION.format("(s.softmax(-1) @ v.float()).to(q.dtype)").replace("64, 16", "64, 520")
    done = cli(*task_file(task), "incumbent=rewritten", "timer.max_s=0.02", "--json")
    tags = done.run["tags"]
    assert (tags["rewritten.cudnn.status"], tags["rewritten.status"]) == ("skipped", "ok")
    assert "UserWarning" not in done.err


def test_quick_does_not_tune_fp32_products_that_cannot_win(cli):
    [window] = [each for each in SPECS if each.stem == "window"]
    words = "task=file", f"task.path={window}", "task.shape.batch=1", "task.floor_us=10"
    tags = cli(*words, "incumbent=quick", "--json").run["tags"]
    assert (tags["torch_best"], tags["max_autotune.status"]) == ("rewritten", "skipped")
    assert "fp32 products have a floor" in tags["max_autotune.reason"]


BIAS_TABLE = """
DTYPE = "bf16"
del work
def make_inputs(n, *, dtype, device):
    at = torch.cartesian_prod(*[torch.arange(SIDE)] * 2)
    apart = at[:, None] - at + SIDE - 1
    qkv = (torch.randn(32, 4, SIDE**2, 32, dtype=dtype) for _ in range(3))
    table = torch.randn((2 * SIDE - 1) ** 2, 4, dtype=dtype)
    places = apart[..., 0] * (2 * SIDE - 1) + apart[..., 1]
    return *qkv, table, places, torch.randn(8, 1, dtype=dtype)
def reference(q, k, v, table, places, mixing):
    bias = ({table})[places.view(-1)].view(*places.shape, -1).permute(2, 0, 1).contiguous()
    return (q * 32**-0.5 @ k.mT + bias).softmax(-1) @ v
"""


@pytest.mark.parametrize("side", [7, 16])
@pytest.mark.parametrize(
    "table", ["table", "16 * (table @ mixing.view(2, 4).repeat(2, 1)).sigmoid()"]
)
def test_flex_takes_a_table_of_biases(cli, task_file, side, table):
    words = task_file(f"SIDE = {side}" + BIAS_TABLE.format(table=table))
    tags = cli(*words, "incumbent=rewritten", "timer.max_s=0.02", "--json").run["tags"]
    assert tags["rewritten.flex.status"] == "ok", tags["rewritten.flex.reason"]
