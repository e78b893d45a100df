"""`harness export`."""

from argparse import Namespace
from pathlib import Path

from harness.cli.arguments import Parser
from harness.core.figures import counted
from harness.core.run import Run
from harness.report.console import print_json, say
from harness.report.progress import warn
from harness.system.errors import BadInput
from harness.tracking.archive import export_runs
from harness.tracking.connection import shown_uri
from harness.tracking.finding import find_run
from harness.tracking.records import Records


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the zip file to write")
    parser.add_argument(
        "run_ids", nargs="*", metavar="RUN_ID", help="runs or sweeps (default: all)"
    )
    parser.add_argument("--experiment", metavar="NAME", help="only this experiment")
    parser.add_json()


def run(arguments: Namespace) -> int:
    if arguments.run_ids and arguments.experiment:
        raise BadInput("name runs or an experiment, not both.")
    chosen: dict[str, tuple[Records, Run]] = {}
    for records, named in (find_run(text, warn) for text in arguments.run_ids):
        points = records.points(named) if named.is_sweep else []
        chosen |= {each.journal_id: (records, each) for each in (named, *points)}
    if not arguments.run_ids:
        records = Records(warn)
        chosen = {each.journal_id: (records, each) for each in records.every(arguments.experiment)}
        if not chosen:
            raise BadInput(f"there are no runs to export in {shown_uri(records.home)}.")
    export_runs(arguments.file.expanduser(), chosen.values())
    if arguments.json:
        print_json(each for _, each in chosen.values())
    else:
        say(f"Exported {counted(len(chosen), 'run')} to {arguments.file}.")
    return 0
