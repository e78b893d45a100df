"""`harness ui`."""

import contextlib
from argparse import Namespace
from collections import defaultdict

from harness.cli.arguments import Parser
from harness.cli.sync import upload_each
from harness.core.run import Run
from harness.report.console import print_json, say
from harness.report.progress import warn
from harness.system.errors import BadInput, Failure
from harness.tracking.connection import shown_uri
from harness.tracking.records import Records
from harness.tracking.server import serving
from harness.tracking.views import prepare_views

Links = dict[str, dict[str, str]]  # by experiment, then by title


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--port", type=int, help="on 127.0.0.1 (default: 5000, or a free one)")
    parser.add_argument("--experiment", metavar="NAME", help="only this experiment's links")
    parser.add_json()


def run(arguments: Namespace) -> int:
    records = Records(warn)
    links, where = _prepare(records, arguments.experiment), shown_uri(records.home)
    if where.startswith("http"):
        _print(links, where.rstrip("/"), arguments)
        return 0
    # Ctrl-C is how this command is meant to end.
    with contextlib.suppress(KeyboardInterrupt), serving(records.home, arguments.port) as started:
        address, server = started
        _print(links, address, arguments)
        if not arguments.json:
            say(f"Serving {where}. Ctrl-C stops it.")
        raise Failure(f"MLflow's server ended with status {server.wait()}.")
    return 0


def _prepare(records: Records, experiment: str | None) -> Links:
    records.recover()
    upload_each(records, records.pending())
    runs: dict[str, list[Run]] = defaultdict(list)
    for each in records.runs(experiment):
        runs[each.experiment].append(each)
    if not runs:
        raise BadInput(f"there are no runs in {shown_uri(records.home)}. Try: harness task=rmsnorm")
    with records.store() as store:
        ids = {name: experiment_id for experiment_id, name in store.experiments().items()}
        return {name: prepare_views(store, ids[name], each) for name, each in runs.items()}


def _print(links: Links, address: str, arguments: Namespace) -> None:
    for experiment, views in links.items():
        urls = {title: address + path for title, path in views.items()}
        if arguments.json:
            print_json([Run(params={"experiment": experiment}, tags=urls)])
            continue
        say(experiment, "bold")
        for title, url in urls.items():
            say(f"  {title:<24}{url}")
