"""`harness tasks`."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.core.events import CatalogueListed
from harness.core.jobs import ListCatalogue
from harness.core.logged import as_text
from harness.core.request import Env, Request
from harness.core.run import Run
from harness.report.console import print_json, print_table
from harness.report.progress import showing_progress
from harness.runner.pools import DEFAULT_POOL


def add_arguments(parser: Parser) -> None:
    parser.add_json()


def run(arguments: Namespace) -> int:
    with showing_progress() as observer:
        observer.step("starting torch")
        environment = DEFAULT_POOL.environment_for(Env(), observer)
        report = environment.run(ListCatalogue(), observer, Request().timeout_s)
    tasks = report.one(CatalogueListed).tasks
    shapes = [{dim: as_text(size) for dim, size in task.shape.items()} for task in tasks]
    if arguments.json:
        print_json(
            Run(
                params={"task": task.name, "dtype": task.dtype}
                | {f"shape.{dim}": size for dim, size in shape.items()},
                tags={"summary": task.summary, "library": as_text(task.has_library)},
            )
            for task, shape in zip(tasks, shapes, strict=True)
        )
    else:
        rows = [
            (task.name, " ".join(map("=".join, shape.items())), task.summary)
            for task, shape in zip(tasks, shapes, strict=True)
        ]
        print_table(("task", "default shape", "computes"), rows)
    return 0
