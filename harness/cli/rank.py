"""`harness rank`."""

from argparse import Namespace

from harness.cli._ranking import publish
from harness.cli.arguments import Parser
from harness.config.placement import split_placement
from harness.config.points import points_of
from harness.pipeline.dispatch import as_logged
from harness.pipeline.expand import expanded, renewed
from harness.pipeline.rank import rank
from harness.pipeline.run import Pipeline
from harness.report.progress import showing_progress
from harness.system.errors import BadInput

_EXAMPLES = """\
examples:
  harness rank task=hf task.model=NAME_OR_FOLDER task.phase=decode task.shape.batch=32
  harness rank task=timm task.model=resnet50 hardware=b200
  harness rank task=file task.path=model.py
  harness rank task=trace task.path=trace.json.gz
"""


def add_arguments(parser: Parser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE")
    parser.add_config_dir()
    parser.add_json()


def run(arguments: Namespace) -> int:
    placement, overrides = split_placement(arguments.overrides)
    typed = points_of(overrides, config_dir=arguments.config_dir)
    with showing_progress() as observer:
        point, *more = expanded(renewed(typed, observer), observer)
        if more:
            raise BadInput("a ranking is of one model at one shape.")
        tags = {"arguments": as_logged(overrides)}
        ranking, runs = rank(Pipeline(observer), placement, point, tags)
    publish(ranking, runs, arguments.json)
    return int(not all(each.passed for each in runs))
