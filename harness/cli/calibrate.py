"""`harness calibrate`."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.core.request import Hardware
from harness.pipeline.roofline import ceilings_run
from harness.report.ceilings import print_roofline
from harness.report.console import print_json
from harness.report.progress import showing_progress


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--hardware",
        type=str.lower,
        choices=("auto", "cpu"),
        default="auto",
        help="the best device present, or the CPU",
    )
    parser.add_json()


def run(arguments: Namespace) -> int:
    with showing_progress() as observer:
        ceilings = ceilings_run(Hardware(name=arguments.hardware), observer, renew=True)
    if arguments.json:
        print_json([ceilings])
    else:
        print_roofline(ceilings)
    return 0
