"""What is partial or broken says so wherever it is shown, and no command costs a user's file."""

import dataclasses
import random
import re
import shutil
import signal
import unicodedata
from pathlib import Path

import pytest

from harness.analysis.compilers import slowdowns_in
from harness.analysis.failures import with_failures_placed
from harness.analysis.history import series_in
from harness.config.plugins import space_of
from harness.core.run import DESCRIPTION, Run
from harness.core.verdict import CAVEAT_MEANINGS
from harness.engine.trials.doubts import loops_over_groups
from harness.report.listing import print_sweep
from harness.report.regions import print_ranking, ranking_html, ranking_text
from harness.tracking.records import Records
from harness.tracking.sweeps import SweepLog
from harness.tracking.views import prepare_views
from tests.kit import BRIEF, QUICK, ROOT, eventually, mlflow_client, start

PARAMS = {"task": "t", "shape.n": "8", "device": "card", "timer": "trace", "incumbent": "all"}


def night(number, times, status="ok", **params):
    metrics = {f"{name}.time_us": us for name, us in times.items()}
    metrics |= {"floor_us": 1, "time_us": min(times.values())} if times else {}
    return Run(str(number), "t", "e", number, number, PARAMS | params, metrics, {"status": status})


def has_regressed(runs):
    return any(each.has_regressed for each in series_in(runs, 0.02))


@pytest.mark.slow
@pytest.mark.parametrize(("step", "least", "most"), [(1, 0, 0.02), (1.03, 0.93, 1)])
def test_lucky_nights_are_no_level_and_hide_no_step(step, least, most):
    draws = random.Random(0)

    def series():
        for number in range(30):
            us = draws.gauss(100, 0.3) * (0.95 if draws.random() < 0.1 else 1)
            yield night(number, {"eager": us * (step if number >= 15 else 1)})

    assert least <= sum(has_regressed(list(series())) for _ in range(400)) / 400 <= most


def test_a_point_that_failed_early_belongs_to_the_card_of_its_sweep():
    def in_sweep(run, sweep):
        return dataclasses.replace(run, tags=run.tags | {"sweep": sweep})

    old, new = night(0, {"eager": 9}), night(1, {"eager": 5}, device="new", **{"shape.n": "4"})
    failed = Run("2", "t", "e", 2, 2, {"task": "t", "shape.n": "8"}, {}, {"status": "failed"})
    timed = [in_sweep(old, "a"), in_sweep(new, "b")]
    placed = with_failures_placed([*timed, in_sweep(failed, "b"), failed], apart_from="device")
    assert [run.params.get("device") for run in placed] == ["card", "new", "new", None]


def test_whatever_had_a_time_and_has_none_is_a_regression_until_it_is_back():
    both = night(0, {"eager": 100, "liger": 50})
    failed = Run("1", "t", "e", 1, 1, {"task": "t", "incumbent": "all"}, {}, {"status": "failed"})
    assert has_regressed([both, failed])
    assert has_regressed([both, night(1, {"eager": 100})])
    assert not has_regressed([both, night(1, {"eager": 100}, incumbent="eager")])
    assert not has_regressed([both, failed, dataclasses.replace(both, run_id="2", started_ms=2)])


def test_the_compilers_view_has_the_largest_change_from_the_lowest_version():
    new = night(0, {"eager": 94, "library": 4}, torch="2.13.0")
    old = night(1, {"eager": 100, "library": 100, "compile": 100}, torch="2.9.1")
    [change] = slowdowns_in([new, old])
    assert (change.run, change.implementation, change.percent) == (new, "library", -96)
    assert change.broken == ("compile",)


@pytest.mark.slow
def test_a_point_that_crashes_under_the_new_setting_is_broken(quick, cli, task_file):
    words = *task_file("if os.environ.get('BROKEN'): os.abort()\n"), "task.shape.n=8"
    old, new = quick(*words).run, quick(*words, "env.vars.BROKEN=1").run
    by_setting = cli("compare", "--by", "env.vars.BROKEN", "--json").run
    assert by_setting["tags"]["eager.change"] == "broken"
    said = cli("compare", old["run_id"], new["run_id"]).out
    assert "1 broken" in said
    assert re.search(r"Differs +env.vars.BROKEN: \(default\) → 1\nBoth", said), said


def test_a_sweep_or_a_ranking_that_was_stopped_says_so_everywhere(capsys):
    metrics = {"planned_points": 24, "regions_us": 10, "regions_floor_us": 1}
    opened = Run("abc", "rank m", metrics=metrics, tags={"kind": "rank"}, params=PARAMS)
    regions = [Run(str(n), params={"region": f"r{n}"}, metrics={"calls": 1}) for n in range(2)]
    parent = SweepLog(None, opened).closed(regions)
    parent = dataclasses.replace(parent, metrics=parent.metrics | metrics)
    print_ranking(parent, regions)
    terminal = capsys.readouterr().out
    print_sweep(parent, regions)
    shown = terminal, capsys.readouterr().out, ranking_html(parent, regions)
    for text in (*shown, ranking_text(parent, regions), parent.tags[DESCRIPTION]):
        assert "Stopped after 2 of 24" in text
        assert "harness resume=abc" in text.replace("\\", "")
        assert "harness apply" not in text
    assert "Stopped" not in SweepLog(None, parent).reopened().tags[DESCRIPTION]


@pytest.mark.parametrize(
    "command", ["report --out a.html", "history --out a.html", "extract latest --out a.py"]
)
def test_a_file_is_replaced_only_as_long_as_nobody_has_edited_it(quick, cli, task_file, command):
    file = Path(command.split()[-1])
    for size in (8, 16):
        quick(*task_file(), f"task.shape.n={size}")
        assert cli(*command.split()).status == 0
    assert not list(Path().glob("*.bak"))
    file.write_text(edited := file.read_text() + "# mine\n")
    assert f"kept as {file}.1.bak" in cli(*command.split()).err
    assert Path(f"{file}.1.bak").read_text() == edited


@pytest.mark.slow
def test_a_leaderboard_finds_each_file_spares_a_users_and_has_its_own_report(cli, task_file):
    task_file(name="tasks/größe.py")
    for name in (unicodedata.normalize("NFD", "sub/mac/größe.py"), "elsewhere/submission.py"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("def run(x): return x * 2\n")
    Path("sub/linked").mkdir()
    Path("sub/linked/größe").symlink_to(Path("elsewhere").absolute())
    Path("sub/linked/circle").symlink_to(Path("sub/linked").absolute())
    words = "leaderboard", "tasks", "sub", "incumbent=eager", "hardware=cpu", "timer.max_s=0.02"
    Path("leaderboard.csv").write_text("name,grade\n")
    assert cli(*words).refused("is no leaderboard's")
    assert cli(*words, "seed=1,2", "--out", "other").refused("one value")
    shutil.move("leaderboard.csv", "mine.csv")
    entrants = cli(*words, "--json").lines
    assert [each["metrics"]["correct_pct"] for each in entrants] == [100, 100]
    cli("report", entrants[0]["tags"]["leaderboard"])
    assert "Measured on a CPU" in Path("report.html").read_text()
    assert "<h1>Leaderboard" in Path("report.html").read_text()


@pytest.mark.slow
def test_a_table_takes_the_fastest_setting(quick, cli, task_file):
    Path("k.py").write_text("import time\ndef run(x, ms): return time.sleep(ms / 1e3) or x * 2\n")
    runs = quick("-m", *task_file(), "candidate=k.py", "candidate.args.ms=0,20").lines
    done = cli("table", "--json")
    assert done.run["metrics"]["time_us"] == runs[0]["metrics"]["candidate.time_us"]
    assert "candidate.args.ms=0" in done.err


def test_a_reference_that_the_compiler_leaves_to_eager_makes_the_headroom_a_bound(trial, task_file):
    task = """
class Exact:
    def __enter__(self): os.environ["EXACT"] = "1"
    def __exit__(self, *_): del os.environ["EXACT"]
def reference(x):
    with Exact():
        return x * 2 + 1
"""
    run = trial(*task_file(task), "incumbent=[eager,compile]")
    assert (run.tags["compile.status"], "incumbent_failed" in run.caveats) == ("failed", True)


@pytest.mark.parametrize(
    ("card", "dtype", "is_a_loop"),
    [
        ("sm_90", "bf16", False),
        ("sm_90", "fp16", True),
        ("sm_80", "bf16", True),
        ("x86_64", "fp32", False),
    ],
)
def test_a_grouped_product_is_one_kernel_on_few_cards(card, dtype, is_a_loop):
    assert loops_over_groups(card, dtype) == is_a_loop


def test_a_search_means_by_a_range_what_a_sweep_does():
    space = space_of(["task.shape.m=range(64,192,64)", "task.shape.n=interval(8,99)"], None)
    assert space.dimensions == ["task.shape.m=range(64,128,64)", "task.shape.n=int(interval(8,99))"]


def test_help_and_hints(bare):
    assert " for a model\n  rank" in bare("help").out
    assert "def reference(" in bare("tasks", "softmax").out
    Path("mine.py").touch()
    assert bare("mine.py").refused("task=file task.path=mine.py")
    assert bare("rank", "t.json.gz").refused("harness rank task=trace task.path=t.json.gz")


def test_every_place_that_sums_a_sweep_up_says_what_failed_and_what_is_a_bound(quick, cli, steered):
    Path("break-2").touch()
    Path("k.py").write_text("def wrong(x): return x")
    words = *steered, "task.shape.n=1,2", "incumbent.extra.mine=k.py:wrong"
    sweep = quick("-m", *words).lines[0]["tags"]["sweep"]
    for name in ("r.html", "r.md"):
        cli("report", sweep, "--out", name)
    cli("report", "--out", "all.html")
    [parent] = mlflow_client().search_runs(["1"], "tags.kind = 'sweep'")
    [own_page] = Path(".harness/journal").glob("*/artifacts/report.html")
    files = (Path(each).read_text() for each in ("r.html", "r.md", "all.html", own_page))
    for text in (cli("show", sweep).out, parent.data.tags[DESCRIPTION], *files):
        words = " ".join(re.sub(r"<[^>]*>|[*:]", " ", text).split())
        assert re.search(r"Failed mine \w{8} .*AssertionError", words), words
        assert f"Caveat {CAVEAT_MEANINGS['incumbent_failed']}" in words


@pytest.mark.slow
def test_a_stopped_sweep_shows_in_its_experiments_report_and_views(cli, steered, seen):
    Path("hold-2").touch()
    launcher = start("-m", *steered, *BRIEF, "task.shape.n=1,2,3", "--json")
    assert eventually(lambda: len(seen()) == 2)
    launcher.send_signal(signal.SIGINT)
    assert len(launcher.communicate()[0].splitlines()) == 1  # the point that was finished
    warned = [cli("report", "--out", name).err for name in ("r.html", "r.md", "r.csv")][-1]
    records = Records(print)
    with records.store() as store:
        prepare_views(store, "1", records.runs("headroom"))
    described = mlflow_client().get_experiment("1").tags[DESCRIPTION]
    for text in (Path("r.html").read_text(), Path("r.md").read_text(), warned, described):
        assert "Stopped after 1 of 3" in text


@pytest.mark.slow
def test_a_report_on_a_sweep_that_was_stopped_at_once_says_how_to_go_on(cli, steered, seen):
    Path("hold-2").touch()
    launcher = start("-m", *steered, *BRIEF, "task.shape.n=2,3")
    assert eventually(seen)
    launcher.send_signal(signal.SIGINT)
    launcher.communicate()
    [sweep] = Path(".harness/journal").iterdir()
    assert cli("report", sweep.name).refused("Stopped after 0 of 2", f"resume={sweep.name}")


@pytest.mark.slow
def test_a_ranking_that_is_whole_has_a_page_with_its_rows_its_id_and_what_to_do_next(cli):
    words = "task=file", f"task.path={ROOT / 'examples/block.py'}", *QUICK
    regions = cli("rank", *words, "--json").lines
    [file] = Path(".harness/journal").glob("*/artifacts/ranking.html")
    ranking, page = file.parents[1].name, file.read_text()
    assert ("What to work on first" in page, "partial" in page) == (True, False)
    assert f"harness apply {ranking[:8]}" in page
    assert CAVEAT_MEANINGS["cpu"] in page
    in_order = sorted(regions, key=lambda run: -run["metrics"]["to_gain_us"])
    assert re.findall(r"<tr><th>(\w+)</th><td>", page) == [e["params"]["region"] for e in in_order]
    terminal, listed = cli("show", ranking).out, cli("runs").out
    assert ranking[:8] in listed
    for short_id in (each["tags"]["journal_id"][:8] for each in regions):
        assert (short_id in page, short_id in terminal, short_id in listed) == (True, True, True)


@pytest.mark.slow
def test_a_ranking_names_a_region_whose_floor_is_an_estimate(cli, task_file):
    masked = """
def make_inputs(n, *, dtype, device):
    return (torch.randn(2, 16, n, 128, dtype=dtype, device=device),)
def reference(x):
    at = torch.arange(x.shape[2], device=x.device)
    near = (at[:, None] - at).abs() < 16
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=near)
"""
    done = cli("rank", *task_file(masked), "hardware=h100_sxm")
    assert f"In attention_1: {CAVEAT_MEANINGS['estimated_work']}" in " ".join(done.out.split())
