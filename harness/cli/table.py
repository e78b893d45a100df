"""`harness table`."""

import math
from argparse import Namespace

from harness.analysis.gates.choosing import time_of_run
from harness.analysis.scores import settings_tried
from harness.cli._selection import add_selection, selected
from harness.cli.arguments import Parser
from harness.core.run import Run
from harness.report.console import print_json
from harness.report.formats import csv_text
from harness.report.progress import warn
from harness.system.errors import BadInput

_LABELS = ("task", "dtype", "device", "timer")


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    parser.add_argument("--step", help="for every row (default: each run's gate.step)")
    parser.add_json()


def run(arguments: Namespace) -> int:
    newest: dict[object, tuple[dict[str, str], float]] = {}
    runs = selected(arguments).runs
    for tried in settings_tried(runs):
        best = min(tried, key=lambda run: run.metrics.get("candidate.time_us", math.inf))
        runs = [run for run in runs if run is best or run not in tried]
        args = (f"{k}={v}" for k, v in best.params.items() if k.startswith("candidate.args."))
        warn(
            f"the row of {best.name} is of the fastest setting: {' '.join(args) or 'the defaults'}."
        )
    for each in runs:
        if time := time_of_run(each):
            step = arguments.step or each.params.get("gate.step", "")
            row = {"step": step, **time.shape, **{key: getattr(time, key) for key in _LABELS}}
            newest[frozenset(row.items())] = row, time.time_us
    if not newest:
        raise BadInput("none of these runs has a time. `harness runs` lists them.")
    if arguments.json:
        print_json(Run(params=row, metrics={"time_us": us}) for row, us in newest.values())
        return 0
    keys = dict.fromkeys(key for row, _ in newest.values() for key in row if key not in _LABELS)
    rows = [[*map(row.get, keys), us, *map(row.get, _LABELS)] for row, us in newest.values()]
    print(csv_text([*keys, "time_us", *_LABELS], rows), end="")
    return 0
