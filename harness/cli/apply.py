"""`harness apply`."""

from argparse import Namespace
from pathlib import Path

from harness.cli.arguments import Parser
from harness.core.request import split_function
from harness.pipeline.apply import apply
from harness.pipeline.packages import require_importable
from harness.pipeline.run import Pipeline
from harness.report.applied import print_applied
from harness.report.console import print_json
from harness.report.progress import showing_progress, warn
from harness.system.errors import BadInput
from harness.system.files import absolute
from harness.tracking.finding import find_run


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run_id", metavar="RANK_ID", help="an id, or the start of one")
    parser.add_argument(
        "kernels", nargs="*", metavar="REGION=FILE[:NAME]", help="in place of that region's winner"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("fast_model"),
        metavar="DIR",
        help="the package to write (default: fast_model)",
    )
    parser.add_argument("--trust", action="store_true", help="apply someone else's ranking")
    parser.add_json()


def run(arguments: Namespace) -> int:
    out, own = absolute(arguments.out), dict(map(_kernel, arguments.kernels))
    require_importable(out)
    records, ranking = find_run(arguments.run_id, warn)
    with showing_progress() as observer:
        applied = apply(Pipeline(observer, records), ranking, own, arguments.trust, out)
    if arguments.json:
        print_json([applied.ranking])
    else:
        wrote = f"{out}. Use it with: from {out.name} import optimize"
        print_applied(applied.ranking, applied.choices, applied.times, applied.form, wrote)
    return 0


def _kernel(word: str) -> tuple[str, str]:
    region, _, reference = word.partition("=")
    file, function = split_function(reference)
    if not file:
        raise BadInput(f"expected REGION=FILE or REGION=FILE:NAME, not {word!r}.")
    return region, f"{absolute(file)}:{function}" if function else str(absolute(file))
