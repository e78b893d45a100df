"""`harness runs`."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.core.numbers import require_positive
from harness.report.console import print_json, say
from harness.report.listing import print_runs
from harness.report.progress import warn
from harness.tracking.connection import shown_uri
from harness.tracking.records import Records

_LATEST = 30


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--experiment", metavar="NAME", help="only this experiment")
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"the newest N (default: {_LATEST}; all with --json)"
    )
    parser.add_json()


def run(arguments: Namespace) -> int:
    require_positive("--limit", arguments.limit)
    records = Records(warn)
    if arguments.json:
        print_json(records.runs(arguments.experiment, arguments.limit))
        return 0
    limit = arguments.limit or _LATEST
    runs = records.runs(arguments.experiment, limit + 1)
    if not runs:
        say(f"No runs in {shown_uri(records.home)} yet. Try: harness task=rmsnorm")
        return 0
    print_runs(runs[:limit])
    if len(runs) > limit:
        say(f"These are the newest {limit}. --limit shows more.")
    return 0
