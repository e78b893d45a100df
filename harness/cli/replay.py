"""`harness replay`."""

import sys
from argparse import Namespace

from harness.analysis.compare.changes import Comparison, compare
from harness.analysis.compare.pairing import Pairing, other_instruments, other_problem
from harness.cli._comparison import (
    add_comparison_arguments,
    check_fails,
    print_comparisons,
    threshold_of,
)
from harness.cli.arguments import Parser
from harness.config.placement import split_placement
from harness.core.point import Point
from harness.core.run import Run
from harness.pipeline.dispatch import run_many, run_one
from harness.pipeline.replay import CannotRestore, Replay, replay_point
from harness.pipeline.run import Pipeline
from harness.pipeline.trust import Untrusted
from harness.report.console import print_json, say
from harness.report.listing import print_sweep, short_name
from harness.report.progress import showing_progress, warn
from harness.report.verdict import print_run
from harness.system.errors import BadInput, Failure
from harness.system.observer import Observer
from harness.system.text import harmless
from harness.tracking.finding import find_run
from harness.tracking.records import Records

# What `git bisect run` takes as "this commit cannot be judged".
_SKIP = 125


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run_id", metavar="RUN_ID", help="a run or a sweep")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="what to change")
    parser.add_argument("--trust", action="store_true", help="run code from someone else's run")
    parser.add_argument(
        "--bisect",
        action="store_true",
        help="use the installed compiler; exit 0 no slower, 1 slower, 125 broken or unclear",
    )
    parser.add_config_dir()
    add_comparison_arguments(parser)


def run(arguments: Namespace) -> int:
    threshold = threshold_of(arguments)
    records, old = find_run(arguments.run_id, warn)
    try:
        with showing_progress() as observer:
            new, pairs = _replay(records, old, arguments, observer)
    except Untrusted as error:
        for name, text in error.shown.items():
            print(harmless(f"--- {name}\n{text.rstrip()}"), file=sys.stderr)
        raise
    except (CannotRestore, Failure) as error:
        if not arguments.bisect:
            raise
        warn(str(error))
        return _SKIP
    obstacles = [_obstacle(records, *pair) for pair in pairs]
    for obstacle in dict.fromkeys(filter(None, obstacles)):
        warn(f"{obstacle}, so the times are not compared.")
    alike = [pair for pair, obstacle in zip(pairs, obstacles, strict=True) if not obstacle]
    pairing = Pairing(short_name(old), short_name(new), alike, [], [])
    comparison = compare(pairing, records.measurement, threshold)
    _print(new, [each for _, each in pairs], comparison, arguments)
    if arguments.bisect:
        return _bisect_status(comparison)
    if arguments.check and not comparison.rows:
        warn("--check has no times to compare.")
        return 1
    passed = all(each.passed for _, each in pairs)
    return int(not passed or check_fails([comparison], arguments))


def _replay(
    records: Records, old: Run, arguments: Namespace, observer: Observer
) -> tuple[Run, list[tuple[Run, Run]]]:
    """Replays a run or a sweep. Returns the new one, and each old run with its replay."""
    placement, overrides = split_placement(arguments.overrides)
    if placement.resume is not None:
        raise BadInput("choose one of replay and resume=.")
    replay = Replay(overrides, arguments.config_dir, arguments.trust, arguments.bisect)
    olds = [each for each in records.points(old) if each.floor_us] if old.is_sweep else [old]
    if not olds:
        raise BadInput(f"sweep {old.run_id} has no point that can be replayed.")
    points: list[Point] = [replay_point(records, each, replay, observer) for each in olds]
    pipeline = Pipeline(observer, records, arguments.into)
    try:
        if old.is_sweep:
            new, runs = run_many(pipeline, placement, points, {"replay_of": old.journal_id})
            return new, list(zip(olds, runs, strict=True))
        new = run_one(pipeline, placement, points[0])
    except BadInput as error:
        raise CannotRestore(str(error)) from error
    return new, [(old, new)]


def _obstacle(records: Records, old: Run, new: Run) -> str | None:
    if new.floor_us and other_problem(old, new):
        return "the replay has another shape, dtype or direction"
    if old.timed and not records.measurement(old):
        return "the old samples are gone"
    return None


def _print(new: Run, runs: list[Run], comparison: Comparison, arguments: Namespace) -> None:
    if arguments.json and len(comparison.pairs) < len(runs):
        print_json(runs)
        return
    if not (arguments.json or arguments.csv or arguments.markdown):
        if new.is_sweep:
            print_sweep(new, runs)
        else:
            print_run(new)
        if not comparison.pairs:
            return
        say()
    print_comparisons([comparison], arguments)


def _bisect_status(comparison: Comparison) -> int:
    if any(other_instruments(pair.old, pair.new) for pair in comparison.pairs):
        return _SKIP
    return 1 if comparison.slower else 0 if comparison.no_slower else _SKIP
