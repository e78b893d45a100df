"""The output that `rank`, `show` and `resume` share."""

from harness.analysis.regions import in_rank_order
from harness.core.logged_sweeps import LoggedRanking
from harness.core.run import Run
from harness.report.console import print_json
from harness.report.progress import warn
from harness.report.regions import print_ranking
from harness.tracking.finding import find_run


def publish(ranking: Run, runs: list[Run], as_json: bool) -> None:
    if as_json:
        for line in LoggedRanking.of(ranking).warnings:
            warn(line)
        print_json(in_rank_order(runs))
        return
    journal = find_run(ranking.journal_id, warn)[0].journal
    page = journal.artifacts(ranking.journal_id) / "ranking.html"
    print_ranking(ranking, runs, str(page) if page.exists() else "")
