import itertools

import pytest

from harness.analysis.compare.changes import compare
from harness.analysis.compare.pairing import pair_by, pair_runs
from harness.core.measurement import Kernel, Outcome
from harness.core.run import Run
from harness.report.comparison import comparison_markdown
from harness.system.errors import BadInput
from tests.kit import measurement_of, timed

CLOCK = itertools.count(1)


def run(name, m=1, tier="T4", **params):
    params = {"task": "gemm", "shape.m": str(m), "device": "H100", "timer": "trace"} | params
    metrics = {"time_us": 150.0, "floor_us": 100.0}
    return Run(name, f"gemm m={m}", "", next(CLOCK), None, params, metrics, {"tier": tier})


def ids(pairing):
    return [(old.run_id, new.run_id) for old, new in pairing.pairs]


def test_sweeps_pair_by_shape_and_then_by_settings():
    old = [run("a", 1, seed="1"), run("b", 1, seed="2"), run("c", 2), run("d", 3)]
    new = [run("x", 2), run("y", 1, seed="2"), run("z", 1, seed="1"), run("w", 4)]
    pairing = pair_runs(old, new, ("old", "new"), mixed=False)
    assert ids(pairing) == [("c", "x"), ("b", "y"), ("a", "z")]
    assert (pairing.old_only, pairing.new_only) == ([old[3]], [new[3]])


def test_by_torch_lets_versions_vary_and_nothing_else():
    runs = [
        run("stale", torch="2.9.1", triton="3.5"),
        run("old", torch="2.9.1", triton="3.5"),
        run("new", torch="2.10.0", triton="3.6"),
        run("tuned", torch="2.11.0", **{"env.vars.X": "1"}),
    ]
    assert [ids(each) for each in pair_by(runs, "torch", None, False)] == [[("old", "new")], []]
    assert ids(pair_by(runs, "torch", "2.10", False)[0]) == [("new", "old")]


def test_a_setting_is_compared_with_its_default():
    runs = [run("plain"), run("tuned", **{"env.vars.X": "1"})]
    assert ids(pair_by(runs, "env.vars.X", None, False)[0]) == [("plain", "tuned")]


@pytest.mark.parametrize(
    ("by", "apart"), [("env.vars.X", {}), ("torch", {"torch": "2.9"}), ("label", {"label": "a"})]
)
def test_earlier_runs_of_another_task_are_not_taken_for_the_baseline(by, apart):
    runs = [run("apart", 2, **apart), run("old", **{by: "2.10"}), run("new", **{by: "2.11"})]
    paired, unpaired = pair_by(runs, by, None, False)
    assert (unpaired.new_only, ids(paired)) == (runs[:1], [("old", "new")])


@pytest.mark.parametrize("other", [{"device": "H200"}, {"timer": "loop"}])
def test_other_devices_and_timers_are_never_compared_silently(other):
    sides = [run("a")], [run("b", **other)], ("old", "new")
    with pytest.raises(BadInput, match="--mixed"):
        pair_runs(*sides, mixed=False)
    found = compare(
        pair_runs(*sides, mixed=True), lambda _: measurement_of([timed("eager", 9)]), 0.02
    )
    assert f"different {next(iter(other))}s" in comparison_markdown(found)


def test_a_report_has_the_mean_the_tiers_the_kernels_and_what_broke():
    def outcomes(eager_us, compile_us, kernel, library):
        kernels = (Kernel(kernel, 1, compile_us),)
        return [timed("eager", eager_us), timed("compile", compile_us, kernels=kernels), library]

    stored = {
        "a": measurement_of(outcomes(1000, 150, "fused_0", timed("library", 500))),
        "b": measurement_of(outcomes(1000, 600, "split|1", Outcome("library", "wrong"))),
    }
    pairing = pair_runs([run("a", torch="1")], [run("b", tier="T2", torch="2")], ("a", "b"), False)
    found = compare(pairing, lambda each: stored[each.run_id], 0.02)
    assert [row.change for row in found.rows] == ["same", "slower", "broken"]
    assert found.geometric_means == pytest.approx({"eager": 1, "compile": 4, "all": 2})
    text = comparison_markdown(found)
    assert all(each in text for each in ("T4 → T2", "torch: 1 → 2", "fused_0 → split\\|1"))


def test_an_incumbent_that_was_wrong_and_now_has_a_time_is_fixed():
    stored = {"a": [Outcome("eager", "wrong")], "b": [timed("eager", 150)]}
    pairing = pair_runs([run("a")], [run("b")], ("a", "b"), False)
    found = compare(pairing, lambda each: measurement_of(stored[each.run_id]), 0.02)
    assert [row.change for row in found.rows] == ["fixed"]


def test_a_disturbed_run_draws_a_warning():
    disturbed = run("b")
    disturbed.tags["caveats"] = "throttled"
    pairing = pair_runs([run("a")], [disturbed], ("a", "b"), False)
    found = compare(pairing, lambda _: measurement_of([timed("eager", 150)]), 0.02)
    assert "Run b has the caveat throttled." in comparison_markdown(found)
