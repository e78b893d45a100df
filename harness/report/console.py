"""Prints to the terminal. Whatever is printed stays text: no markup, and no escape codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.core.run import Run
from harness.report.formats import filled_columns
from harness.system.text import harmless

# A file or a pipe has no width, and a wrapped id or figure cannot be searched for.
_UNWRAPPED = 10_000

Cell = str | Text


def open_console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNWRAPPED
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def styled(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


def say(text: Cell = "", style: str = "") -> None:
    open_console().print(text if isinstance(text, Text) else styled(text, style), soft_wrap=True)


def print_json(runs: Iterable[Run]) -> None:
    for run in runs:
        print(json.dumps(run.to_dict(), allow_nan=False), flush=True)


def print_table(
    headers: Sequence[str], rows: Sequence[Sequence[Cell]], figures: Sequence[str] = ()
) -> None:
    """Prints a table. `figures` names the columns of numbers. Empty columns are left out."""
    headers, rows = filled_columns(headers, rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        whole = header in (*figures, "run")
        table.add_column(
            styled(header),
            justify="right" if header in figures else "left",
            no_wrap=whole,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(_text, row))
    _print_trimmed(table)


def print_facts(facts: Sequence[tuple[str, Cell]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", overflow="fold")
    grid.add_column(overflow="fold")
    for name, text in facts:
        grid.add_row(styled(name), _text(text))
    _print_trimmed(grid)


def _text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else styled(cell)


def _print_trimmed(table: Table) -> None:
    console = open_console()
    with console.capture() as captured:
        console.print(table)
    print(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE), end="", flush=True)
