"""`harness import`."""

from argparse import Namespace
from pathlib import Path

from harness.cli.arguments import Parser
from harness.cli.sync import upload_each
from harness.core.figures import counted
from harness.pipeline.entries import with_description
from harness.report.console import print_json, say
from harness.report.progress import warn
from harness.tracking.archive import read_archive
from harness.tracking.connection import shown_uri
from harness.tracking.records import Records


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an export, or another home")
    parser.add_json()


def run(arguments: Namespace) -> int:
    entries = list(map(with_description, read_archive(arguments.file.expanduser())))
    records = Records(warn)
    records.journal.prepare()
    added = sum(records.journal.take(entry) for entry in entries)
    runs = upload_each(records, [records.journal.run(entry.run.run_id) for entry in entries])
    if arguments.json:
        print_json(runs)
    else:
        known = f" {len(entries) - added} were there already." if added < len(entries) else ""
        say(f"Imported {counted(added, 'run')} into {shown_uri(records.home)}.{known}")
    return int(len(runs) < len(entries))
