"""`harness roofline`."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.pipeline.roofline import roofline_run
from harness.report.ceilings import print_roofline
from harness.report.console import print_json
from harness.report.progress import showing_progress


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--flops", type=float, help="matrix FLOPs")
    parser.add_argument("--bytes", type=float, help="the least bytes that must be moved")
    parser.add_argument(
        "--dtype", default="bf16", help="the precision of the FLOPs (default: bf16)"
    )
    parser.add_argument(
        "--hardware", default="auto", metavar="NAME", help="a datasheet (default: measure)"
    )
    parser.add_argument("--time-us", type=float, metavar="T", help="also give achieved rates")
    parser.add_config_dir()
    parser.add_json()


def run(arguments: Namespace) -> int:
    with showing_progress() as observer:
        roofline = roofline_run(
            arguments.flops,
            arguments.bytes,
            arguments.dtype,
            arguments.hardware,
            arguments.time_us,
            arguments.config_dir,
            observer,
        )
    if arguments.json:
        print_json([roofline])
    else:
        print_roofline(roofline)
    return 0
