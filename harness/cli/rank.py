"""`harness rank`."""

import functools
from argparse import Namespace
from collections.abc import Callable

from harness.cli._ranking import publish
from harness.cli.arguments import Parser
from harness.config.placement import split_placement
from harness.config.points import points_of
from harness.core.point import Point
from harness.pipeline.dispatch import as_logged
from harness.pipeline.expand import expanded, renewed
from harness.pipeline.rank import rank
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import Swept
from harness.report.console import print_table, say
from harness.report.progress import showing_progress
from harness.report.rankings import over_shapes
from harness.system.errors import BadInput, Failure
from harness.system.observer import Observer

_EXAMPLES = """\
examples:
  harness rank task=hf task.model=NAME_OR_FOLDER task.phase=decode task.shape.batch=32
  harness rank task=timm task.model=resnet50 hardware=b200
  harness rank -m task=hf task.model=NAME_OR_FOLDER task.shape.seq=512,4096
  harness rank task=file task.path=model.py
  harness rank task=trace task.path=trace.json.gz
"""


def add_arguments(parser: Parser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="rank at each of a,b,c")
    parser.add_config_dir()
    parser.add_json()


def run(arguments: Namespace) -> int:
    placement, overrides = split_placement(arguments.overrides)
    typed = points_of(overrides, arguments.multirun, arguments.config_dir)
    tags = {"arguments": as_logged(overrides)}
    with showing_progress() as observer:
        points = expanded(renewed(typed, observer), observer)
        if len(points) > 1 and not arguments.multirun:
            raise BadInput("a ranking is of one model at one shape. Add -m to make several.")
        ranked = functools.partial(rank, Pipeline(observer), placement, tags=tags)
        if len(points) == 1:
            rankings = {"": ranked(points[0])}
        else:
            rankings = _each_ranked(ranked, points, observer)
    for ranking, runs in rankings.values():
        publish(ranking, runs, arguments.json)
        if len(points) > 1 and not arguments.json:
            say()
    if len(rankings) > 1 and not arguments.json:
        headers, rows, meaning = over_shapes(rankings)
        print_table(headers, rows, list(rankings))
        say(f"\n{meaning}")
    have_passed = all(each.passed for _, runs in rankings.values() for each in runs)
    return int(len(rankings) < len(points) or not have_passed)


def _each_ranked(
    ranked: Callable[[Point], Swept], points: list[Point], observer: Observer
) -> dict[str, Swept]:
    """Returns the rankings by the settings that differ. One that cannot be made costs no other."""
    keys = dict.fromkeys(key for point in points for key in point.settings)
    varied = [key for key in keys if len({point.settings.get(key) for point in points}) > 1]
    rankings, errors = {}, []
    for point in points:
        own = (key for key in varied if key in point.settings)
        name = " ".join(f"{key.removeprefix('task.shape.')}={point.settings[key]}" for key in own)
        try:
            rankings[name] = ranked(point)
        except (BadInput, Failure) as error:
            errors.append(error)
            observer.warn(f"there is no ranking for {name}: {error}")
    if not rankings:
        raise errors[0]
    return rankings
