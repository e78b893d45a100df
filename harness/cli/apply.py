"""`harness apply`."""

import shutil
from argparse import Namespace
from pathlib import Path

from harness.cli.arguments import Parser
from harness.core.request import split_function
from harness.pipeline.apply import ENTRY, apply
from harness.pipeline.run import Pipeline
from harness.report.console import print_json
from harness.report.progress import showing_progress, warn
from harness.report.regions import print_applied
from harness.system.errors import BadInput
from harness.system.files import absolute, write_atomically
from harness.tracking.finding import find_run

_MARK = b"written by `harness apply`"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run_id", metavar="RANK_ID", help="an id, or the start of one")
    parser.add_argument(
        "kernels", nargs="*", metavar="REGION=FILE[:NAME]", help="in place of that region's winner"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("fast_model"),
        metavar="DIR",
        help="the package to write (default: fast_model)",
    )
    parser.add_argument("--trust", action="store_true", help="apply someone else's ranking")
    parser.add_json()


def run(arguments: Namespace) -> int:
    out, own = absolute(arguments.out), dict(map(_kernel, arguments.kernels))
    _require_free(out, own)
    records, ranking = find_run(arguments.run_id, warn)
    with showing_progress() as observer:
        applied = apply(Pipeline(observer, records), ranking, own, arguments.trust)
    for stale in ("regions", "kernels"):
        shutil.rmtree(out / stale, ignore_errors=True)
    for name, text in applied.package.texts.items():
        write_atomically(out / name, text)
    if arguments.json:
        print_json([applied.ranking])
    else:
        wrote = f"{out}. Use it with: from {out.name} import accelerate"
        print_applied(applied.ranking, applied.choices, applied.times, wrote)
    return 0


def _kernel(word: str) -> tuple[str, str]:
    region, _, reference = word.partition("=")
    file, function = split_function(reference)
    if not file:
        raise BadInput(f"expected REGION=FILE or REGION=FILE:NAME, not {word!r}.")
    return region, f"{absolute(file)}:{function}" if function else str(absolute(file))


def _require_free(out: Path, own: dict[str, str]) -> None:
    if not out.name.isidentifier():
        raise BadInput(f"--out {out.name} is no name that Python could import.")
    is_ours = (out / ENTRY).is_file() and _MARK in (out / ENTRY).read_bytes()
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not is_ours):
        raise BadInput(f"{out} exists, and apply did not write it. Choose another --out.")
    if any(Path(each).is_relative_to(out) for each in own.values()):
        raise BadInput(f"{out} would be written over, and holds your kernel. Choose another --out.")
