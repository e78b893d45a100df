"""`harness leaderboard`."""

from argparse import Namespace
from pathlib import Path

from harness.cli.arguments import Parser
from harness.config.placement import split_placement
from harness.config.points import points_of
from harness.config.text import quoted
from harness.core.logged_sweeps import LoggedSweep
from harness.core.point import Point
from harness.core.run import Run
from harness.engine.tasks.catalogue import catalogue_names
from harness.pipeline.dispatch import as_logged
from harness.pipeline.expand import expanded, renewed
from harness.pipeline.leaderboard import (
    entrants_in,
    leaderboard_points,
    log_standings,
    run_leaderboard,
)
from harness.pipeline.run import Pipeline
from harness.report.console import print_json
from harness.report.leaderboard import MARKS, leaderboard_files, print_leaderboard
from harness.report.progress import showing_progress, warn
from harness.system.errors import BadInput
from harness.system.files import absolute
from harness.system.outputs import write_output
from harness.tracking.finding import find_run

# The command sets these itself.
_TAKEN = (
    "task",
    "task.path",
    "task.name",
    "candidate",
    "candidate.path",
    "candidate.name",
    "sweep",
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "tasks", metavar="TASKS", help="a folder, or built-in tasks such as gemm,topk"
    )
    parser.add_argument(
        "submissions", type=Path, metavar="SUBMISSIONS", help="holds ENTRANT/TASK.py"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="for the page, CSV and JSON (default: here)",
    )
    parser.add_config_dir()
    parser.add_json()


def run(arguments: Namespace) -> int:
    placement, overrides = split_placement(arguments.overrides)
    if placement.resume is not None:
        raise BadInput(f"go on with it as with any sweep: harness resume={placement.resume}")
    entrants, out = entrants_in(absolute(arguments.submissions)), absolute(arguments.out)
    if out.is_file():
        raise BadInput(f"--out {out} must be a folder.")
    for name, mark in MARKS.items():
        if (file := out / name).is_file() and mark not in file.read_bytes()[:1000]:
            raise BadInput(
                f"{file} exists, and is no leaderboard's. Move it, or choose another --out."
            )
    tasks = _tasks(arguments, overrides)
    tags = {"arguments": as_logged(overrides)}
    with showing_progress() as observer:
        points = leaderboard_points(
            expanded(renewed(tasks, observer), observer), entrants, observer
        )
        sweep = run_leaderboard(Pipeline(observer), placement, points, list(entrants), out, tags)
    return publish(sweep, arguments.json)


def publish(sweep: Run, as_json: bool) -> int:
    """Logs, prints and writes the standings of a sweep that has ended, and returns the exit status.

    A submission that fails is a result, and no failure.
    """
    board, runs = log_standings(find_run(sweep.journal_id, warn)[0], sweep)
    out = Path(LoggedSweep.of(sweep).leaderboard_folder)
    if as_json:
        print_json(runs)
        for task, why in board.left_out.items():
            warn(f"{task} is left out: {why}")
    else:
        print_leaderboard(board, [("Page", str(out / "leaderboard.html")), ("Sweep", sweep.run_id)])
    for name, text in leaderboard_files(board).items():
        write_output(out / name, text, warn)
    return int(bool(board.left_out))


def _tasks(arguments: Namespace, overrides: list[str]) -> list[Point]:
    for key in (each.partition("=")[0].lstrip("+") for each in overrides):
        if key in _TAKEN or key.partition(".")[0] == "gate":
            raise BadInput(f"{key} does not apply to a leaderboard.")
    if len(points_of([*overrides, "candidate=challenger"], True, arguments.config_dir)) > 1:
        raise BadInput("a leaderboard has one value of each setting. Make one for each value.")
    names = arguments.tasks.split(",")
    if absolute(arguments.tasks).exists() or not set(names) <= set(catalogue_names()):
        chosen = [["task=file", f"task.path={quoted(str(absolute(arguments.tasks)))}"]]
    else:
        chosen = [[f"task={name}"] for name in dict.fromkeys(names)]
    # Any candidate will do until each file takes its place.
    words = [*overrides, "candidate=challenger"]
    points = [points_of([*task, *words], config_dir=arguments.config_dir)[0] for task in chosen]
    request = points[0].request
    if request and not (request.incumbent.names or request.incumbent.extra):
        raise BadInput("a leaderboard needs incumbents, since its speed-ups are over them.")
    return points
