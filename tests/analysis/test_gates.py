"""Gates, from the command line and from a test."""

import csv
import io
from pathlib import Path

import pytest

import harness
from tests.kit import mlflow_client

pytestmark = pytest.mark.slow

SLEEPS = "import time\ndef run(x):\n    time.sleep(0.02)\n    return x * 2\n"
RIGHT = "def run(x): return x * 2\n"
TABLE = "step,n,time_ms\n1,8,500\n1,16,500\n2,8,0.5\n"


def test_a_slow_candidate_exits_1_with_both_times(cli, judge):
    assert judge(SLEEPS, "gate.reference_us=1e6").run["tags"]["gate"] == "pass"
    done = judge(SLEEPS, "gate.reference_us=1000")
    assert (done.status, done.run["tags"]["gate"], done.run["tags"]["status"]) == (1, "fail", "ok")
    own = f"{done.run['metrics']['candidate.time_us']:,.0f} µs against 1,000 µs"
    assert own in cli("show", done.run["run_id"]).out


def test_a_wrong_candidate_fails_any_gate(judge):
    done = judge("def run(x): return x", "gate.reference_us=1e9")
    assert (done.status, done.run["tags"]["gate"]) == (1, "fail")


def test_the_best_incumbent_and_an_earlier_run_are_references(judge):
    slow = judge(SLEEPS, "incumbent=eager", "gate=incumbent").run
    assert slow["tags"]["gate"] == "fail"
    assert slow["metrics"]["gate.reference_us"] == slow["metrics"]["eager.time_us"]
    earlier = f"gate.run={slow['run_id']}"
    fast = judge(RIGHT, earlier).run
    assert fast["tags"]["gate"] == "pass"
    assert fast["metrics"]["gate.reference_us"] == slow["metrics"]["candidate.time_us"]
    assert judge(RIGHT, earlier, "task.shape.n=8").refused("no time for n=8", "n=1024")
    assert judge(RIGHT, earlier, "timer=loop").refused("timer best_of, not loop")
    assert judge(RIGHT, earlier, "task.dtype=fp64").refused("dtype fp32, not fp64")


def test_on_a_cpu_a_reference_from_the_default_timer_is_one_from_the_wall_clock(judge):
    earlier = judge(RIGHT, "timer=trace").run
    assert earlier["params"]["timer"] == "wall"
    words = f"gate.run={earlier['run_id']}", "timer=trace", "gate.tolerance=1e9"
    assert judge(RIGHT, *words).run["tags"]["gate"] == "pass"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("gate.table=times.csv", "steps 1, 2"),
        ("gate.table=times.csv gate.step=3", "no step 3"),
        ("gate.table=times.csv gate.step=2 task.shape.n=16", "no time for n=16"),
        ("gate.table=gone.csv", "cannot read"),
        ("gate.run=12e34567", "12e34567"),
        ("gate.table=times.csv gate.reference_us=1", "one reference time"),
        ("gate=incumbent", "incumbent=none"),
    ],
)
def test_a_missing_reference_exits_2(judge, words, said):
    Path("times.csv").write_text(TABLE)
    assert judge(RIGHT, *words.split()).refused(said)


def test_the_courses_gate_selects_its_recipe_and_refuses_another_device(cli):
    Path("k.py").write_text(RIGHT)
    words = "gate=tirx_gemm_b200", "gate.step=4", "candidate=k.py", "hardware=cpu"
    asked = cli(*words, "--cfg", "--json").run
    assert (asked["task"]["name"], asked["task"]["dtype"]) == ("gemm", "fp16")
    assert (asked["timer"]["name"], asked["candidate"]["zeroed"]) == ("loop", True)
    assert asked["check"] == {"rtol": 1e-3, "atol": 1e-2, "hard": False}
    assert cli(*words).refused("for the device b200")


def test_a_table_from_runs_gates_later_ones_and_a_replay_needs_no_table(cli, judge):
    runs = judge(SLEEPS, "-m", "task.shape.n=8,16").lines
    Path("ours.csv").write_text(cli("table", runs[0]["tags"]["sweep"], "--step", "a").out)
    gated = judge(RIGHT, "gate.table=ours.csv", "gate.step=a").lines
    assert [run["params"]["shape.n"] for run in gated] == ["8", "16"]
    references = [run["metrics"]["gate.reference_us"] for run in gated]
    assert references == [run["metrics"]["candidate.time_us"] for run in runs]
    assert "warnings" not in gated[0]["tags"]
    Path("ours.csv").unlink()
    assert cli("replay", gated[0]["run_id"], "--json").run["tags"]["gate"] == "pass"


def test_a_course_is_graded_by_step(cli, quick, task_file):
    Path("times.csv").write_text(TABLE)
    for name, text in (("=a", SLEEPS), ("b", RIGHT + "def v2(x): return x\n")):
        Path(f"handed/{name}").mkdir(parents=True)
        Path(f"handed/{name}/k.py").write_text(text + "v1 = run\nv2 = globals().get('v2', run)")
    words = "candidate.path=handed/*/k.py:v${gate.step}", "gate.table=times.csv", "gate.step=1,2"
    assert len(quick("-m", *task_file(), "incumbent=none", *words).lines) == 2 * 3
    rows = list(csv.reader(io.StringIO(cli("grade").out)))
    assert rows[0] == ["candidate", "step 1", "step 2", "steps_passed"]
    assert [row[1:] for row in rows[1:]] == [["pass", "slow", "1"], ["pass", "wrong", "1"]]


def test_one_call_gates_a_step_in_a_test(cli, task_file):
    Path("times.csv").write_text(TABLE)
    Path("k.py").write_text(SLEEPS)
    words = *task_file(), "hardware=cpu", "timer.max_s=0.01", "gate.table=times.csv"
    runs = harness.gate(*words, "gate.step=1", candidate="k.py:run")
    assert [(run.passed, run.time_us) for run in runs] == [(True, None)] * 2
    with pytest.raises(AssertionError, match=r"µs against 500\.0 µs"):
        harness.gate(*words, "gate.step=2", candidate="k.py")
    with pytest.raises(harness.BadInput, match="no step 9"):
        harness.gate(*words, "gate.step=9", candidate="k.py")


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("M,N,time_us\n8,8,9e6\n", "gives m, n, which the task does not have"),
        ("rows,N,time_us\n8,8,9e6\n", "and not its cols"),
        ("rows,cols,time_us\n8,8,9e6\n,16,1\n", "line 3 has no rows"),
    ],
)
def test_a_row_that_may_be_for_another_shape_is_no_reference(quick, table, said):
    Path("t.csv").write_text(table)
    Path("k.py").write_text(RIGHT)
    assert quick("task=softmax", "candidate=k.py", "gate.table=t.csv").refused(said)


def test_a_grade_follows_a_refused_submission_and_no_runs_name(cli, quick, task_file):
    def grades():
        return {
            Path(r["params"]["candidate"]).stem: r["tags"]["step all"]
            for r in cli("grade", "--json").lines
        }

    words = "-m", *task_file(), "incumbent=none", "candidate.path=k_*.py", "gate.reference_us=9e6"
    for name in "ab":
        Path(f"k_{name}.py").write_text(RIGHT)
    mlflow_client().update_run(quick(*words).lines[0]["run_id"], name="best try")
    assert grades() == {"k_a": "pass", "k_b": "pass"}
    for name in "ac":
        Path(f"k_{name}.py").write_bytes(b"# gr\xf6\xdfe")
    assert grades() == {"k_a": "failed", "k_b": "pass"}
    quick(*words)
    for name in "ac":
        Path(f"k_{name}.py").unlink()
    assert grades() == {"k_a": "failed", "k_b": "pass", "k_c": "failed"}


def test_a_sweep_whose_candidate_changed_says_so_and_has_no_score(cli, quick, task_file):
    Path("k.py").write_text(f"{RIGHT}open(__file__, 'a').write('#')\n")
    done = quick("-m", *task_file(), "task.shape.n=8,16", "candidate=k.py")
    assert "mixes versions of" in done.err
    [parent] = [run for run in cli("runs", "--json").lines if "mixed_code" in run["tags"]]
    assert "candidate.speedup_geomean" not in parent["metrics"]
    assert "no score" in cli("show", parent["run_id"]).out
