"""The arguments that pick stored runs: some ids, or else an experiment."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.core.run import Run
from harness.report.progress import warn
from harness.system.errors import BadInput
from harness.tracking.finding import find_run
from harness.tracking.records import Records
from harness.tracking.sweeps import last_attempts


def add_selection(parser: Parser) -> None:
    parser.add_argument("run_ids", nargs="*", metavar="RUN_ID", help="runs or sweeps")
    parser.add_argument(
        "--experiment", metavar="NAME", help="in place of ids (default: the latest run's)"
    )


def selected(arguments: Namespace) -> list[tuple[Records, list[Run]]]:
    """For each id, or for the experiment: its home, and its runs without any sweep's parent."""
    if arguments.run_ids and arguments.experiment:
        raise BadInput("name runs or an experiment, not both.")
    if named := [find_run(text, warn) for text in arguments.run_ids]:
        return [(home, home.points(run) if run.is_sweep else [run]) for home, run in named]
    records = Records(warn)
    name = arguments.experiment or next((run.experiment for run in records.runs(limit=1)), None)
    runs = [run for run in reversed(records.runs(name)) if not run.is_summary]
    return [(records, last_attempts(runs)[::-1])]


def selected_runs(arguments: Namespace) -> list[Run]:
    """Oldest first."""
    runs = {run.run_id: run for _, group in selected(arguments) for run in group}
    return sorted(runs.values(), key=lambda run: run.started_ms)
