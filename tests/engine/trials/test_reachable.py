"""`reachable_us` adds to the floor what no kernel escapes."""

import pytest

from harness.core.ceilings import Ceilings
from harness.core.roofline import floor_of
from harness.core.work import Work

CARD = Ceilings(
    "card", "measured", {"read": 1e12}, {"fp32": 1e13}, 5e10, (), {"1000": 1.0, "3e6": 4.0}, 1e12
)
CHAIN = """
def make_inputs(n, *, dtype, device):
    return torch.randn(8, 32, dtype=dtype, device=device), torch.randn(32, 32, device=device)
def reference(x, w):
    for _ in range(40):
        x = {}
    return x
del work
"""


@pytest.mark.parametrize(
    ("work", "reachable_us", "since"),
    [
        (Work(bytes=8), 1, "best copy"),
        (Work(bytes=1_500_500), 2.5, "best copy"),
        (Work(bytes=1e9), 1000, None),
        (Work(bytes=1e9, special_functions=4e9), 3000, "special functions"),
        (Work(bytes=1e6, serial_steps=100), 100, "dependent steps"),
        (Work(bytes=8, floor_us=0.5), 0.5, None),
    ],
)
def test_it_is_the_largest_of_its_parts(work, reachable_us, since):
    floor = floor_of(work, CARD)
    assert floor.reachable_us == pytest.approx(reachable_us)
    assert since in floor.why_unreachable if since else floor.why_unreachable is None


def test_an_estimate_that_a_kernel_has_beaten_is_dropped():
    floor = floor_of(Work(bytes=1e7, serial_steps=100), CARD)
    assert (floor.in_view_of(150).reachable_us, floor.in_view_of(50).reachable_us) == (100, 10)


def test_a_datasheet_has_an_estimate_and_the_verdict_shows_both(cli):
    words = "task=rmsnorm", "task.shape={rows:64,cols:4096}", "hardware=h200"
    metrics = cli(*words, "--json").run["metrics"]
    # The best copy of 1 MB takes 1.41 µs on that card, which is 6.2 times its floor.
    assert metrics["reachable_us"] == pytest.approx(1.41, rel=0.25)
    assert metrics["floor_us"] == pytest.approx(0.22, rel=0.02)
    assert "since the best copy of so few bytes" in cli(*words).out


def test_exponentials_are_counted_in_any_task(trial):
    expr = "task.expr=(-(x[:, None] - y) ** 2).exp().sum(1)", "task.inputs={x:[32768],y:[32768]}"
    run = trial("task=expr", *expr, "task.dtype=fp32", "hardware=h200")
    # The card takes 4.1 T of them a second, and a kernel can spare it a quarter.
    assert run.metrics["reachable_us"] == pytest.approx(0.75 * 2**30 / 4.1e6, rel=0.05)


@pytest.mark.parametrize(("step", "is_serial"), [("(x @ w).tanh()", True), ("x @ w + x", False)])
def test_only_a_chain_that_no_scan_can_shorten_counts(trial, task_file, step, is_serial):
    run = trial(*task_file(CHAIN.format(step)), "hardware=h200")
    assert (run.metrics["reachable_us"] == 40) == is_serial


def test_without_a_gpu_the_counters_are_said_to_be_missing_and_the_run_stands(quick, task_file):
    tags = quick(*task_file(), "counters=true").run["tags"]
    assert tags["status"] == "ok"
    assert "There are no counters: they need an NVIDIA GPU." in tags["warnings"]
