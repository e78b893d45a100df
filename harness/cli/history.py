"""`harness history`."""

import datetime
from argparse import Namespace
from pathlib import Path

from harness.cli._comparison import add_threshold
from harness.cli.arguments import Parser
from harness.core.numbers import require_positive
from harness.pipeline.stored import followed, select
from harness.report.console import print_json
from harness.report.history import findings_in, history_html, print_history
from harness.report.progress import warn
from harness.system.errors import BadInput
from harness.system.outputs import write_output


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--experiment", metavar="NAME", help="(default: the latest run's)")
    parser.add_argument("--check", action="store_true", help="exit 1 while a regression stands")
    parser.add_argument(
        "--since",
        type=datetime.datetime.fromisoformat,
        metavar="DATE",
        help="leave out earlier runs, which accepts the regressions before it",
    )
    add_threshold(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("history.html"),
        metavar="FILE",
        help="for the plots (default: history.html)",
    )
    parser.add_json()


def run(arguments: Namespace) -> int:
    require_positive("--threshold", arguments.threshold)
    out: Path = arguments.out.expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--out {out} must end in .html.")
    selection = select([], arguments.experiment, warn)
    since_ms = int(1000 * arguments.since.timestamp()) if arguments.since else 0
    series, across = followed(selection, since_ms, arguments.threshold / 100, warn)
    findings = findings_in(series, across)
    write_output(out, history_html(series, findings), warn)
    if arguments.json:
        print_json(each.as_run() for each in findings)
    else:
        print_history(series, findings, str(out))
    return int(arguments.check and any(each.has_regressed for each in series))
