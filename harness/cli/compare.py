"""`harness compare`."""

from argparse import Namespace

from harness.analysis.compare.changes import Comparison, compare
from harness.analysis.compare.pairing import Pairing, differing_params, pair_by, pair_runs
from harness.cli._comparison import (
    add_comparison_arguments,
    check_fails,
    print_comparisons,
    threshold_of,
)
from harness.cli._selection import selected
from harness.cli.arguments import Parser
from harness.core.run import Run
from harness.report.listing import short_name
from harness.report.progress import warn
from harness.system.errors import BadInput
from harness.tracking.finding import find_run


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "run_ids", nargs="*", metavar="RUN_ID", help="the old run or sweep, then the new one"
    )
    add_pairing_arguments(parser)
    parser.add_argument(
        "--experiment", metavar="NAME", help="with --by (default: the latest run's)"
    )
    add_comparison_arguments(parser)


def add_pairing_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--by", metavar="PARAM", help="compare the named runs, or an experiment, by this param"
    )
    parser.add_argument("--baseline", metavar="VALUE", help="with --by (default: the oldest)")
    parser.add_argument("--mixed", action="store_true", help="allow other devices and timers")


def run(arguments: Namespace) -> int:
    comparisons = compared(arguments, threshold_of(arguments))
    print_comparisons(comparisons, arguments)
    return int(check_fails(comparisons, arguments))


def compared(arguments: Namespace, threshold: float) -> list[Comparison]:
    if not arguments.by and (len(arguments.run_ids) != 2 or arguments.baseline):
        raise BadInput("name two runs or two sweeps, or give --by PARAM.")
    groups = selected(arguments)
    homes = {each.run_id: home for home, runs in groups for each in runs}
    sides = [_measured(runs) for _, runs in groups]
    if arguments.by:
        runs = list({each.run_id: each for side in sides for each in side}.values())
        pairings = pair_by(runs, arguments.by, arguments.baseline, arguments.mixed)
    else:
        old, new = (short_name(find_run(text, warn)[1]) for text in arguments.run_ids)
        pairings = [pair_runs(sides[0], sides[1], (old, new), arguments.mixed)]
    comparisons = [
        compare(pairing, lambda each: homes[each.run_id].measurement(each), threshold)
        for pairing in pairings
    ]
    if not any(comparison.rows for comparison in comparisons):
        raise BadInput(f"nothing to pair: {_why_unpaired(pairings[0], arguments.by)}")
    return comparisons


def _measured(runs: list[Run]) -> list[Run]:
    measured = [each for each in runs if not each.is_summary and each.status != "projected"]
    if not measured:
        cause = "projected runs have no times" if runs else "there are no runs"
        raise BadInput(f"nothing to pair: {cause}.")
    return measured


def _why_unpaired(pairing: Pairing, by: str | None) -> str:
    if pairing.pairs:
        return "the runs have no timed incumbent in common."
    nearest = min(
        (differing_params(old, new) for old in pairing.old_only for new in pairing.new_only),
        key=len,
    )
    listed = ", ".join(f"{key} ({old}, {new})" for key, (old, new) in nearest.items() if key != by)
    return f"the runs that are most alike differ in {listed}."
