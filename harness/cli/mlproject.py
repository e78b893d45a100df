"""What MLproject's entry points call. `mlflow run` passes all overrides as one argument."""

import contextlib
import os
import shlex
from argparse import Namespace

from harness.cli.arguments import Parser
from harness.cli.main import run_command
from harness.report.progress import warn
from harness.system.errors import BadInput
from harness.tracking.records import Records, StoreError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--line", required=True, action="append", help="words, as a shell has them")


def run(arguments: Namespace) -> int:
    opened = os.environ.get("MLFLOW_RUN_ID")
    try:
        try:
            words = [word for line in arguments.line for word in shlex.split(line)]
        except ValueError as error:
            raise BadInput(f"cannot split {arguments.line[-1]!r} into words: {error}.") from error
        return run_command(words, into=opened)
    except BadInput as error:
        # MLflow has made the run already. It should at least say why it holds nothing.
        if opened:
            with contextlib.suppress(StoreError), Records(warn).store() as store:
                store.client.set_tag(opened, "status", "failed")
                store.client.set_tag(opened, "error", str(error))
        raise
