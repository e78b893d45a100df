"""`harness report`."""

from argparse import Namespace
from pathlib import Path

from harness.cli._selection import add_selection, selected
from harness.cli.arguments import Parser
from harness.cli.compare import add_pairing_arguments
from harness.core.figures import counted
from harness.core.measurement import Measurement
from harness.core.run import Run
from harness.core.statistics import THRESHOLD_PCT
from harness.pipeline.leaderboard import LEADERBOARD, page_of
from harness.pipeline.stored import compared, require_comparable
from harness.report.console import print_json, say
from harness.report.page import report_html
from harness.report.progress import warn
from harness.report.ranking import ranked, ranking_csv, ranking_markdown
from harness.report.regions import ranking_html
from harness.system.errors import BadInput
from harness.system.outputs import write_output


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Two ids, or --by, give a comparison."
    add_selection(parser)
    add_pairing_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="(default: report.html) A name that ends in .md or .csv gets the ranking alone",
    )
    parser.add_json()


def run(arguments: Namespace) -> int:
    out: Path = arguments.out.expanduser()
    if out.suffix.lower() not in (".html", ".htm", ".md", ".csv"):
        raise BadInput(f"--out {out} must end in .html, .md or .csv.")
    selection = selected(arguments)
    runs = list({each.run_id: each for _, group in selection.groups for each in group}.values())
    if not runs:
        why = next(iter(selection.summary.notices), "Try: harness task=rmsnorm")
        raise BadInput(f"there are no runs to report. {why}")

    def read(each: Run) -> Measurement | None:
        return selection.home_of(each).readable_measurement(each)

    summary = selection.summary
    if out.suffix.lower() == ".md":
        text = ranking_markdown(runs, summary)
    elif out.suffix.lower() == ".csv":
        text = ranking_csv(runs)
        for notice in summary.notices:  # a table has no place for them
            warn(notice)
    elif [each.is_ranking for each in selection.named] == [True] and not arguments.by:
        text = ranking_html(selection.named[0], runs)
    elif [LEADERBOARD.recognises(e) and e.is_sweep for e in selection.named] == [True] and (
        page := page_of(selection.groups[0][0], selection.named[0])
    ):
        text = page
    else:
        comparisons, by, baseline = [], arguments.by, arguments.baseline
        if by or len(arguments.run_ids) == 2:
            require_comparable(arguments.run_ids, by, baseline)
            comparisons = compared(selection, by, baseline, arguments.mixed, THRESHOLD_PCT / 100)
        text = report_html(_title(selection.named, runs), runs, read, summary, comparisons)
    write_output(out, text, warn)
    if arguments.json:
        print_json(ranked(runs))
    else:
        say(f"Wrote {counted(len(runs), 'run')} to {out}.")
    return 0


def _title(named: list[Run], runs: list[Run]) -> str:
    if len(named) == 1:
        return named[0].name
    return f"Experiment {', '.join(dict.fromkeys(each.experiment for each in runs))}"
