"""`harness compare`."""

from argparse import Namespace

from harness.analysis.compare.code import code_difference
from harness.cli._comparison import (
    add_comparison_arguments,
    check_fails,
    print_comparisons,
    threshold_of,
)
from harness.cli._selection import selected
from harness.cli.arguments import Parser
from harness.core.logged_sweeps import LoggedRanking
from harness.pipeline.stored import Selection, compared, require_comparable
from harness.report.console import print_facts, print_table, say
from harness.report.formats import csv_text, fenced, markdown_table
from harness.report.rankings import as_texts, side_by_side
from harness.system.errors import BadInput
from harness.system.text import harmless


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "run_ids", nargs="*", metavar="RUN_ID", help="the old run or sweep, then the new one"
    )
    add_pairing_arguments(parser)
    parser.add_argument(
        "--experiment", metavar="NAME", help="with --by (default: the latest run's)"
    )
    parser.add_argument("--code", action="store_true", help="show how the generated code differs")
    add_comparison_arguments(parser)


def add_pairing_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--by", metavar="PARAM", help="compare the named runs, or an experiment, by this param"
    )
    parser.add_argument("--baseline", metavar="VALUE", help="with --by (default: the oldest)")
    parser.add_argument("--mixed", action="store_true", help="allow other devices and timers")


def run(arguments: Namespace) -> int:
    threshold = threshold_of(arguments)
    if arguments.code and (arguments.json or arguments.csv):
        raise BadInput("--code goes with neither --json nor --csv.")
    require_comparable(arguments.run_ids, arguments.by, arguments.baseline)
    selection = selected(arguments)
    is_plain = not (arguments.by or arguments.json or arguments.check or arguments.code)
    if is_plain and all(each.is_ranking for each in selection.named):
        _print_rankings(selection, arguments)
        return 0
    comparisons = compared(selection, arguments.by, arguments.baseline, arguments.mixed, threshold)
    print_comparisons(comparisons, arguments)
    for pair in (pair for each in comparisons if arguments.code for pair in each.pairs):
        old, new = (selection.home_of(each).files(each) for each in (pair.old, pair.new))
        if any(name.startswith("code/") for name in old.keys() & new.keys()):
            text = code_difference(old, new) or "The generated code is the same."
        else:
            text = "The runs have no generated code in common."
        text = harmless(f"{pair.new.name}\n{text}")
        print(f"\n{fenced(text, 'diff')}" if arguments.markdown else f"\n{text}")
    return int(check_fails(comparisons, arguments))


def _print_rankings(selection: Selection, arguments: Namespace) -> None:
    old, new = zip(selection.named, (runs for _, runs in selection.groups), strict=True)
    headers, rows = side_by_side(old, new)
    if arguments.csv:
        print(csv_text(headers, rows), end="")
    elif arguments.markdown:
        print(markdown_table(headers, as_texts(rows), headers[2:]))
    else:
        places = [LoggedRanking.of(each).place for each in selection.named]
        print_facts(
            [("Old", f"{old[0].name} on {places[0]}"), ("New", f"{new[0].name} on {places[1]}")]
        )
        say()
        print_table(headers, as_texts(rows), headers[2:])
