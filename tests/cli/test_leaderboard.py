import csv
import json
import re
from pathlib import Path

import pytest

from harness.analysis.compare.intervals import Ratio
from harness.analysis.leaderboard import Leaderboard, Standing, Submission
from harness.report.leaderboard import leaderboard_files
from tests.kit import QUICK, UNFLUSHED, eventually, start

SLOW = (
    "def reference(x):\n    time.sleep(0.03 if x.device.type == 'cpu' else 0)\n    return 2 * x\n"
)
FAST, WRONG = "run = lambda x: x + x", "run = lambda x: x"
ODD = "=<b>x & y"


def standing(name, *speedups):
    def submission(value):
        if value is None:
            return Submission("wrong")
        ratio = Ratio(value, value / 1.02, value * 1.02)
        return Submission("ok", speedup=ratio, over_eager=2 * value, recovered_pct=50 * (value > 1))

    return Standing(name, dict(enumerate(map(submission, speedups))))


def test_the_metrics_count_every_task_and_give_no_credit_for_noise():
    metrics = standing("a", 4, 1.01, 0.25, None).metrics
    assert metrics["speedup_geomean"] == pytest.approx(1.01 ** (1 / 3))
    assert metrics["speedup_high"] / metrics["speedup_geomean"] == pytest.approx(1.02 ** (3**-0.5))
    names = "correct_pct", "fast_1_pct", "fast_2_pct", "eager.fast_2_pct", "recovered_pct"
    assert [metrics[name] for name in names] == [75, 25, 25, 50, 25]


def test_correct_tasks_come_first_and_a_difference_within_the_noise_is_a_tie():
    every = [
        standing("a", 2, 2),
        standing("b", 2, 1.98),
        standing("c", 1, 1),
        standing("d", 9, None),
    ]
    board = Leaderboard(every, {}, {})
    assert [board.rank_of(each) for each in every] == [1, 1, 3, 4]


def test_an_entrants_name_stays_text():
    files = leaderboard_files(Leaderboard([standing(ODD)], {}, {}))
    assert "=&lt;b&gt;x &amp; y" in files["leaderboard.html"]
    assert files["leaderboard.csv"].splitlines()[1].startswith(f"'{ODD},")
    assert json.loads(files["leaderboard.json"])["entrants"][0]["entrant"] == ODD


@pytest.fixture
def contest(task_file):
    for name in ("one", "two"):
        task_file(SLOW, f"tasks/{name}.py")
    files = {
        "good/one.py": FAST,
        "good/more/TWO/submission.py": FAST,
        f"{ODD}/one.py": FAST,
        f"{ODD}/two.py": "import os\nos._exit(1)",
        "lazy/one.py": WRONG,
        "lazy/tow.py": FAST,
    }
    for name, text in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(text)
    return "leaderboard", "tasks", "in", *QUICK, *UNFLUSHED


@pytest.mark.slow
def test_a_leaderboard_is_killed_resumed_and_logged(cli, contest):
    process = start(*contest, "--out", "results")
    assert eventually(lambda: len(list(Path(".harness/journal").glob("[!.]*"))) >= 3)
    process.kill()
    said = process.communicate()[1]
    assert "lazy lacks a task, and has files that fit none: tow.py" in said
    done = cli(re.search(r"resume=\w+", said)[0], "--json")
    ranked = [(r["params"]["entrant"], r["metrics"]["correct_pct"]) for r in done.lines]
    assert (ranked, done.status) == ([("good", 100), (ODD, 50), ("lazy", 0)], 0)
    assert done.lines[0]["metrics"]["fast_2_pct"] == 100
    lazy = json.loads(Path("results/leaderboard.json").read_text())["entrants"][2]
    assert [each["status"] for each in lazy["tasks"].values()] == ["wrong", "missing"]
    rows = list(csv.DictReader(Path("results/leaderboard.csv").read_text().splitlines()))
    assert [row["rank"] for row in rows] == ["1", "2", "3"]
    logged = cli("runs", "--json").lines
    assert sum("eager.time_us" in run["metrics"] for run in logged) == 2
    assert sum("entrant" in run["params"] for run in logged) == 3
    for command in (["runs"], ["report"], ["show", done.lines[0]["run_id"]]):
        assert cli(*command).status == 0


@pytest.mark.parametrize(
    ("more", "words"),
    [("incumbent=none", "needs incumbents"), ("gate=incumbent", "does not apply")],
)
def test_what_makes_no_leaderboard_is_refused(bare, contest, more, words):
    assert bare(*contest, more).refused(words)
