"""`harness extract`."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from harness.cli.arguments import Parser
from harness.pipeline.extract import extracted
from harness.report.console import print_json, say
from harness.report.progress import showing_progress, warn
from harness.system.errors import BadInput
from harness.system.outputs import write_output
from harness.system.text import harmless
from harness.tracking.finding import find_run


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run_id", metavar="RUN_ID", help="an id, or the start of one")
    parser.add_argument("--out", type=Path, metavar="FILE.py", help="(default: print it)")
    parser.add_argument("--trust", action="store_true", help="run someone else's task to record it")
    parser.add_json()


def run(arguments: Namespace) -> int:
    out: Path | None = arguments.out and arguments.out.expanduser()
    if out and out.suffix != ".py":
        raise BadInput(f"--out {out} must end in .py.")
    if arguments.json and not out:
        raise BadInput("--json prints the run, so the file needs --out.")
    records, stored = find_run(arguments.run_id, warn)
    with showing_progress() as observer:
        text, omissions = extracted(records, stored, arguments.trust, observer)
    if (
        out
        and out.exists()
        and out.read_bytes().partition(b"\n")[0] != text.partition("\n")[0].encode()
    ):
        raise BadInput(f"{out} exists, and is no extracted file. Choose another name.")
    for each in omissions:
        warn(each)
    if not records.journal.is_own(stored.journal_id):
        warn("this run was not made here. Read the file before you run it.")
    if out is None:
        print(harmless(text) if sys.stdout.isatty() else text, end="")
        return 0
    write_output(out, text, warn)
    if arguments.json:
        print_json([stored])
    else:
        say(f"Wrote {out}. Run it with: python {shlex.quote(str(out))}")
    return 0
