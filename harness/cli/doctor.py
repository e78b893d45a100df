"""`harness doctor`."""

from argparse import Namespace

from harness.cli.arguments import Parser
from harness.core.run import Run
from harness.pipeline.doctor import diagnose
from harness.report.console import print_json, print_table, styled
from harness.report.progress import showing_progress

_STYLES = {"ok": "green", "limited": "yellow", "missing": "bold red"}


def add_arguments(parser: Parser) -> None:
    parser.add_json()


def run(arguments: Namespace) -> int:
    with showing_progress() as observer:
        findings = diagnose(observer)
    if arguments.json:
        print_json(
            Run(params={"check": each.part}, tags={"status": each.status, "detail": each.detail})
            for each in findings
        )
    else:
        rows = [(f.part, styled(f.status, _STYLES[f.status]), f.detail) for f in findings]
        print_table(("part", "state", "detail"), rows)
    return int(any(each.status == "missing" for each in findings))
