"""`harness sync`."""

from argparse import Namespace
from collections.abc import Sequence

from harness.cli.arguments import Parser
from harness.core.figures import counted
from harness.core.run import Run
from harness.report.console import print_json, say
from harness.report.progress import warn
from harness.system.errors import BadInput, Failure
from harness.tracking.connection import shown_uri
from harness.tracking.records import Records, StoreError, is_outage


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--erased", action="store_true", help="also those that the store once had, and has erased"
    )
    parser.add_json()


def run(arguments: Namespace) -> int:
    records = Records(warn)
    recovered = records.recover()
    if records.is_down:
        raise Failure("the store is down, so not everything was uploaded.")
    pending, erased = records.pending(), records.erased()
    if arguments.erased:
        pending = records.journalled(without=set(records.journal.ids()) - erased) + pending
    elif erased:
        warn(f"the store has erased {counted(len(erased), 'run')}. --erased uploads them again.")
    sent = upload_each(records, pending)
    uploaded = list({each.run_id: each for each in (*recovered, *sent)}.values())
    if arguments.json:
        print_json(uploaded)
    else:
        say(f"Uploaded {counted(len(uploaded), 'run')} to {shown_uri(records.home)}.")
    return int(len(sent) < len(pending))


def upload_each(records: Records, runs: Sequence[Run]) -> list[Run]:
    """Uploads the runs, and returns those that the store took.

    One that it refuses gets a warning, and holds up no other.
    """
    uploaded, refusals = [], list[str]()
    for each in runs:
        try:
            uploaded.append(records.upload(each))
        except (BadInput, StoreError) as error:
            if is_outage(error):
                raise
            refusals.append(str(error))
    for text in dict.fromkeys(refusals):
        warn(f"{counted(refusals.count(text), 'run')} kept in the journal only: {text}")
    return uploaded
