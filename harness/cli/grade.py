"""`harness grade`."""

from argparse import Namespace
from pathlib import Path

from harness.analysis.gates.grades import grades_of
from harness.cli._selection import add_selection, selected
from harness.cli.arguments import Parser
from harness.core.run import Run
from harness.report.console import print_json
from harness.report.formats import csv_text
from harness.system.errors import BadInput
from harness.system.files import read_text


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    parser.add_json()


def run(arguments: Namespace) -> int:
    grades = grades_of(selected(arguments).runs, _is_refused)
    if not grades:
        raise BadInput("none of these runs had a gate.")
    rows = [
        Run(
            params={"candidate": file},
            metrics={"steps_passed": list(steps.values()).count("pass")},
            tags={f"step {step}": grade for step, grade in steps.items()},
        )
        for file, steps in grades.items()
    ]
    if arguments.json:
        print_json(rows)
    else:
        cells = [each.params | each.tags | each.metrics for each in rows]
        print(csv_text(list(cells[0]), (list(each.values()) for each in cells)), end="")
    return 0


def _is_refused(file: str) -> bool:
    path = Path(file)
    try:
        if path.is_file() and path.suffix != ".so":
            read_text(path)
    except BadInput:
        return True
    return False
