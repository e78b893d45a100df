import csv
import io
import shutil
from pathlib import Path

import pytest

from tests.kit import SLEEPER, TINY, artifacts_of


@pytest.fixture
def sleeper(quick, task_file):
    """Measures a task that takes about as long as it is told to, and gives the run."""

    def measure(delay_s, *words):
        Path("delay").write_text(str(delay_s))
        return quick(*task_file(SLEEPER), "timer=trace", *words).lines[0]

    return measure


def test_check_fails_on_a_slowdown_only(cli, sleeper):
    fast, slow = sleeper(0.01)["run_id"], sleeper(0.2, "label==cmd()")["run_id"]
    assert cli("compare", slow, fast, "--check").status == 0
    assert cli("compare", fast, slow).status == 0
    done = cli("compare", fast[:10], slow, "--check", "--csv")
    [row] = csv.DictReader(io.StringIO(done.out))
    assert (done.status, row["change"], row["new_run_id"]) == (1, "slower", slow)
    assert float(row["ratio"]) == pytest.approx(float(row["new_us"]) / float(row["old_us"]))
    assert "| eager |" in cli("compare", "--by", "label", "--markdown").out


@pytest.mark.slow
def test_two_sweeps_pair_by_shape(cli, quick):
    old, new = (quick("-m", *TINY, f"task.shape.rows={rows}").lines for rows in ("4,8", "8,2,4"))
    done = cli("compare", old[0]["tags"]["sweep"], new[0]["tags"]["sweep"], "--json")
    assert [line["tags"]["baseline"] for line in done.lines] == [old[1]["run_id"], old[0]["run_id"]]
    assert "without a partner: 1" in done.err


def test_what_cannot_be_compared_is_refused(cli, quick):
    assert cli("compare", "--by", "torch").refused("there are no runs")
    others = "seed=0", "task.shape.rows=4", "timer=loop", "hardware=b200"
    base, shaped, looped, projected = (quick(*TINY, each).run["run_id"] for each in others)
    assert cli("compare", base, shaped).refused("nothing to pair", "shape.rows (8, 4)")
    assert cli("compare", base, looped).refused("timer", "--mixed")
    assert "different timers" in cli("compare", base, looped, "--mixed").out
    assert cli("compare", base, projected).refused("projected")
    assert cli("compare", "--by", "torch").refused("every run has torch=")
    assert cli("compare", "--by", "trch").refused("Did you mean torch")
    assert cli("compare", base, "f" * 32).refused("no run's id")
    assert cli("compare", base).refused("two runs")


@pytest.mark.slow
def test_an_ambiguous_prefix_is_refused(cli):
    runs = cli("-m", "hardware=b200", "seed=range(17)", "--json").lines
    firsts = [run["run_id"][0] for run in runs]
    assert cli("replay", max(firsts, key=firsts.count)).refused("ambiguous")


def test_a_replay_needs_neither_the_folder_nor_the_files(cli, quick, task_file, move_to):
    more = """
from factor import FACTOR
def library(x):
    print("saw", FACTOR, x.flatten()[:3].tolist())
    return x * FACTOR
"""
    task = task_file(more, "tasks/mine.py")
    Path("tasks/factor.py").write_text("FACTOR = 2\n")
    Path("conf/preset").mkdir(parents=True)
    Path("conf/preset/p.yaml").write_text("seed: 41\n")
    first = quick(*task, "incumbent=library", "preset=p", "--config-dir=conf")
    shutil.rmtree("conf")
    Path("tasks/factor.py").write_text("FACTOR = 3\n")
    edited = cli("replay", first.run["run_id"], "--json")
    shutil.rmtree("tasks")
    move_to("elsewhere")
    deleted = cli("replay", first.run["run_id"][:12], "--json")
    for again in (edited, deleted):
        assert again.run["params"] == first.run["params"]
        assert again.run["tags"]["replay_of"] == first.run["run_id"]
        assert "library.ratio" in again.run["metrics"]
        assert again.err.splitlines()[-1] == first.err.splitlines()[-1]
    assert cli("replay", first.run["run_id"], "seed=1").err.splitlines()[-1] not in first.err


def test_a_replay_says_what_differs(cli, quick):
    run_id = quick(*TINY).run["run_id"]
    assert "repeats: (default) → 2" in cli("replay", run_id, "repeats=2").out
    assert "not compared" in cli("replay", run_id, "task.shape.rows=2").err
    assert cli("replay", run_id, "task=gemm").refused("keeps its task")


def test_a_sweep_replays_as_a_sweep(cli, quick):
    old = quick("-m", *TINY, "task.shape.rows=4,0,8").lines
    new = cli("replay", old[0]["tags"]["sweep"], "--json").lines
    assert [run["tags"]["replay_of"] for run in new] == [old[0]["run_id"], old[2]["run_id"]]
    assert len({run["tags"]["sweep"] for run in [*old, *new]}) == 2


@pytest.mark.parametrize(
    ("delay", "status"), [("0.01", 0), ("0.15", 125), ("0.8", 1), ("not a number", 125)]
)
@pytest.mark.slow
def test_bisect_answers_as_git_expects(cli, sleeper, delay, status):
    run_id = sleeper(0.15)["run_id"]
    Path("delay").write_text(delay)
    done = cli("replay", run_id, "--bisect", "--json")
    assert (done.status, done.run["params"]["cache"]) == (status, "cold")


@pytest.mark.slow
def test_someone_elses_code_is_shown_and_needs_trust(cli, quick, task_file, move_to, monkeypatch):
    own_code = quick(*task_file("open('ran', 'w')\n")).run["run_id"]
    built_in = quick(*TINY).run["run_id"]
    settings = quick(*TINY, "env.inductor.max_fusion_size=9").run["run_id"]
    library = quick(*TINY, "task.library=lambda x: x.softmax(-1)").run["run_id"]
    cli("export", "runs.zip")
    monkeypatch.setenv("HARNESS_HOME", str(move_to("laptop") / ".harness"))
    cli("import", "../runs.zip")
    done = cli("replay", own_code)
    assert done.refused("--trust")
    assert "open('ran', 'w')" in done.err
    assert not Path("ran").exists()
    assert cli("replay", library).refused("--trust")
    assert "env.inductor.max_fusion_size" in cli("replay", settings).err
    assert cli("replay", own_code, "--trust").status == cli("replay", built_in).status == 0
    assert Path("ran").exists()


def test_a_gpu_run_is_not_replayed_on_a_cpu_unasked(cli, quick):
    run = quick(*TINY).run
    path = artifacts_of(run) / "measurement.json"
    path.write_text(path.read_text().replace('"kind": "cpu"', '"kind": "cuda"'))
    assert cli("replay", run["run_id"]).refused("was measured on", "hardware=auto")
    assert cli("replay", run["run_id"], "--bisect").status == 125
