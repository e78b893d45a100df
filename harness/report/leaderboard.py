"""A leaderboard in the terminal, as a page, as CSV and as JSON."""

import json
from typing import Any

from harness.analysis.leaderboard import RANKING_BY, Leaderboard, Standing, Submission
from harness.analysis.summary import summary_of
from harness.core.figures import counted, digits, interval, percent, short_id, times
from harness.core.logged_run import LoggedRun
from harness.report.console import print_facts, print_table, say
from harness.report.formats import csv_text
from harness.report.templates import render

_COLUMNS = {
    "correct_pct": "correct",
    "fast_1_pct": "faster",
    "fast_2_pct": "2× faster",
    "speedup_geomean": "speed-up",
    "recovered_pct": "recovered",
    "eager.fast_1_pct": "fast_1 over eager",
    "eager.speedup_geomean": "speed-up over eager",
}
_HEADERS = ("rank", "entrant", *_COLUMNS.values())
_METRICS = (*_COLUMNS, "eager.fast_2_pct", "speedup_low", "speedup_high")
_MOST_REASON = 300
# Each file has this near its start.
MARKS = {
    "leaderboard.html": b"<title>Leaderboard: ",
    "leaderboard.csv": b"entrant,rank,correct_pct",
    "leaderboard.json": b'"entrants": [',
}
_RULES = (
    "Entrants are ranked by their correct tasks, and then by their speed-up over the best "
    "incumbent, as a geometric mean over those tasks. A difference within the noise is a tie."
)


def print_leaderboard(board: Leaderboard, facts: list[tuple[str, str]]) -> None:
    say(_title(board), "bold")
    say()
    print_table(_HEADERS, _rows(board), _HEADERS[2:])
    say()
    print_facts([("Ranking", _RULES), *_doubts(board), *facts])


def leaderboard_files(board: Leaderboard) -> dict[str, str]:
    runs = board.as_runs()
    rows = (
        [each.entrant, board.rank_of(each), *map(each.metrics.get, _METRICS)]
        for each in board.standings
    )
    entrants = [
        run.params
        | run.metrics
        | {"tasks": {task: _facts(s) for task, s in each.submissions.items()}}
        for run, each in zip(runs, board.standings, strict=True)
    ]
    page = render(
        "leaderboard.html",
        title=_title(board),
        rules=_RULES,
        headers=_HEADERS,
        rows=_rows(board),
        doubts=_doubts(board),
        entrants=[each.entrant for each in board.standings],
        tasks=[
            (
                task,
                LoggedRun.of(run),
                digits(run.time_us),
                [_cell(each.submissions[task]) for each in board.standings],
            )
            for task, run in board.tasks.items()
        ],
    )
    return {
        "leaderboard.html": page,
        "leaderboard.csv": csv_text(("entrant", "rank", *_METRICS), rows),
        "leaderboard.json": json.dumps(
            {"entrants": entrants, "left_out": board.left_out}, indent=1
        ),
    }


def _title(board: Leaderboard) -> str:
    devices = ", ".join(dict.fromkeys(LoggedRun.of(run).device for run in board.tasks.values()))
    counts = f"{counted(len(board.standings), 'entrant')} on {counted(len(board.tasks), 'task')}"
    return f"{counts}, {devices}" if devices else counts


def _rows(board: Leaderboard) -> list[list[str]]:
    ranks = [board.rank_of(each) for each in board.standings]
    rows = []
    for rank, standing in zip(ranks, board.standings, strict=True):
        place = f"{rank}=" if ranks.count(rank) > 1 else str(rank)
        rows.append([place, standing.entrant, *(_figure(standing, key) for key in _COLUMNS)])
    return rows


def _figure(standing: Standing, key: str) -> str:
    value = standing.metrics.get(key)
    if value is None:
        return ""
    return percent(value) if key.endswith("_pct") else times(value)


def _doubts(board: Leaderboard) -> list[tuple[str, str]]:
    facts = [("Left out", f"{task}: {why[:_MOST_REASON]}") for task, why in board.left_out.items()]
    flaws = {task: board.flaws_of(task) for task in board.tasks}
    facts += [("Can be gamed", f"{task}: {names}") for task, names in flaws.items() if names]
    for task, run in board.tasks.items():
        if ranking_by := run.tags.get(RANKING_BY):
            said = f"{task} is scored over its benchmarks, by `{ranking_by}`. The last is shown."
            facts.append(("Benchmarks", said))
    facts += summary_of(board.tasks).doubts
    for standing in board.standings:
        for task, each in standing.submissions.items():
            if each.run and "candidate_fragile" in each.run.caveats:
                facts.append(("Fragile", f"{standing.entrant} fails {task} on hard inputs."))
            if each.run and "candidate_below_floor" in each.run.caveats:
                facts.append(
                    ("Read its code", f"{standing.entrant} is far under the floor of {task}.")
                )
    return facts


def _cell(submission: Submission) -> dict[str, str]:
    speedup, run_id = submission.speedup, short_id(submission.run) if submission.run else ""
    if speedup is None:
        kind = "missing" if submission.status == "missing" else "bad"
        return {
            "kind": kind,
            "text": submission.status,
            "more": submission.reason[:_MOST_REASON],
            "run": run_id,
        }
    kind = "faster" if speedup.low > 1 else "slower" if speedup.high < 1 else "tie"
    more = interval(speedup.low, speedup.high)
    return {"kind": kind, "text": times(speedup.value), "more": more, "run": run_id}


def _facts(submission: Submission) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "status": submission.status,
        "reason": submission.reason,
        "run_id": submission.run and submission.run.run_id,
        "speedup_over_eager": submission.over_eager,
    }
    if speedup := submission.speedup:
        facts |= {
            "speedup": speedup.value,
            "speedup_low": speedup.low,
            "speedup_high": speedup.high,
        }
    return {key: value for key, value in facts.items() if value}
