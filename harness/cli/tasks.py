"""`harness tasks`."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.core.events import CatalogueListed
from harness.core.jobs import ListCatalogue
from harness.core.logged import as_text
from harness.core.request import Env, Request
from harness.core.run import Run
from harness.engine.tasks.catalogue import builtin_sources, catalogue_names, reference_text
from harness.report.console import print_json, print_table, say
from harness.report.progress import showing_progress
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import unknown


def add_arguments(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show its arguments and reference")
    parser.add_json()


def run(arguments: Namespace) -> int:
    if arguments.name not in (None, *catalogue_names()):
        raise unknown("task", arguments.name, catalogue_names())
    with showing_progress() as observer:
        observer.step("starting torch")
        environment = DEFAULT_POOL.environment_for(Env(), observer)
        report = environment.run(ListCatalogue(), observer, Request().timeout_s)
    tasks = [e for e in report.one(CatalogueListed).tasks if arguments.name in (None, e.name)]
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
    elif arguments.name:
        [task], sources = tasks, builtin_sources(arguments.name)
        sizes = " ".join(f"task.shape.{dim}={size}" for dim, size in shapes[0].items())
        say(f"{task.name}: {task.summary}", "bold")
        say(f"Its defaults are {sizes} task.dtype={task.dtype}.")
        say("A kernel defines run, with the arguments and the outputs of reference.\n")
        print(reference_text(sources.texts[sources.entry]))
    else:
        rows = [
            (task.name, " ".join(map("=".join, shape.items())), task.summary)
            for task, shape in zip(tasks, shapes, strict=True)
        ]
        print_table(("task", "default shape", "computes"), rows)
    return 0
