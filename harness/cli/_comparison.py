"""The flags and the output that `compare` and `replay` share."""

from argparse import Namespace
from collections.abc import Sequence

from harness.analysis.compare.changes import Comparison
from harness.cli.arguments import Parser
from harness.core.numbers import require_positive
from harness.core.statistics import THRESHOLD_PCT
from harness.report.comparison import comparison_csv, comparison_markdown, print_comparison
from harness.report.console import print_json, say
from harness.report.progress import warn
from harness.system.errors import BadInput


def add_comparison_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="exit 1 if anything is slower or has lost its time"
    )
    add_threshold(parser)
    parser.add_argument("--markdown", action="store_true", help="print Markdown")
    parser.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_json()


def add_threshold(parser: Parser) -> None:
    parser.add_argument(
        "--threshold",
        type=float,
        default=THRESHOLD_PCT,
        metavar="PCT",
        help="the least change that counts, in percent (default: 2)",
    )


def threshold_of(arguments: Namespace) -> float:
    """Returns the threshold as a share.

    It also checks the other shared flags, before any work is done.
    """
    if arguments.json + arguments.markdown + arguments.csv > 1:
        raise BadInput("choose one of --json, --markdown and --csv.")
    require_positive("--threshold", arguments.threshold)
    return float(arguments.threshold) / 100


def print_comparisons(comparisons: Sequence[Comparison], arguments: Namespace) -> None:
    pairs = [pair for comparison in comparisons for pair in comparison.pairs]
    if arguments.json or arguments.csv:
        # These formats have no place for them.
        for text in dict.fromkeys(text for pair in pairs for text in pair.warnings):
            warn(text)
        if left := sum(len(c.pairing.old_only) + len(c.pairing.new_only) for c in comparisons):
            warn(f"runs without a partner: {left}.")
    if arguments.json:
        print_json(pair.as_run() for pair in pairs)
    elif arguments.csv:
        print(comparison_csv(comparisons), end="")
    elif arguments.markdown:
        print("\n\n".join(map(comparison_markdown, comparisons)))
    else:
        for index, comparison in enumerate(comparisons):
            if index:
                say()
            print_comparison(comparison)


def check_fails(comparisons: Sequence[Comparison], arguments: Namespace) -> bool:
    return arguments.check and any(each.slower or each.broken for each in comparisons)
