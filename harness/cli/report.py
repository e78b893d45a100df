"""`harness report`."""

from argparse import Namespace
from pathlib import Path

from harness.cli._comparison import THRESHOLD_PCT
from harness.cli._selection import add_selection, selected
from harness.cli.arguments import Parser
from harness.cli.compare import add_pairing_arguments, compared
from harness.core.measurement import Measurement
from harness.core.run import Run
from harness.report.console import print_json, say
from harness.report.figures import counted
from harness.report.page import report_html
from harness.report.progress import warn
from harness.report.ranking import ranked, ranking_csv, ranking_markdown
from harness.system.errors import BadInput
from harness.system.files import write_atomically
from harness.tracking.finding import find_run

_TABLES = {".md": ranking_markdown, ".csv": ranking_csv}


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
    if out.suffix.lower() not in (".html", ".htm", *_TABLES):
        raise BadInput(f"--out {out} must end in .html, .md or .csv.")
    groups = selected(arguments)
    homes = {each.run_id: home for home, runs in groups for each in runs}
    runs = list({each.run_id: each for _, group in groups for each in group}.values())
    if not runs:
        raise BadInput("there are no runs to report. Try: harness task=rmsnorm")

    def read(each: Run) -> Measurement | None:
        return homes[each.run_id].readable_measurement(each)

    if table := _TABLES.get(out.suffix.lower()):
        text = table(runs)
    else:
        compares = arguments.by or len(arguments.run_ids) == 2
        comparisons = compared(arguments, THRESHOLD_PCT / 100) if compares else []
        text = report_html(_title(arguments, runs), runs, read, comparisons)
    try:
        write_atomically(out, text)
    except OSError as error:
        raise BadInput(f"cannot write {out}: {error.strerror}.") from error
    if arguments.json:
        print_json(ranked(runs))
    else:
        say(f"Wrote {counted(len(runs), 'run')} to {out}.")
    return 0


def _title(arguments: Namespace, runs: list[Run]) -> str:
    if len(arguments.run_ids) == 1:
        return find_run(arguments.run_ids[0], warn)[1].name
    return f"Experiment {', '.join(dict.fromkeys(each.experiment for each in runs))}"
