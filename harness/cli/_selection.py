"""The arguments that pick stored runs: some ids, or else an experiment."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.pipeline.stored import Selection, select
from harness.report.progress import warn


def add_selection(parser: Parser) -> None:
    parser.add_argument("run_ids", nargs="*", metavar="RUN_ID", help="runs or sweeps")
    parser.add_argument(
        "--experiment", metavar="NAME", help="in place of ids (default: the latest run's)"
    )


def selected(arguments: Namespace) -> Selection:
    return select(arguments.run_ids, arguments.experiment, warn)
