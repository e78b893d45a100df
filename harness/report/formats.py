"""Tables as CSV and Markdown, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from harness.system.text import harmless, markdown_text

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")

T = TypeVar("T")


def filled_columns(
    headers: Sequence[str], rows: Sequence[Sequence[T]]
) -> tuple[list[str], list[list[T]]]:
    kept = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    return [headers[index] for index in kept], [[row[index] for index in kept] for row in rows]


def csv_text(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run a formula, and a terminal an escape code.
        return harmless(f"'{value}" if _FORMULA.match(value) else value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in (headers, *rows))
    return text.getvalue()


def markdown_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], figures: Sequence[str] = ()
) -> str:
    rule = ["---:" if header in figures else "---" for header in headers]
    lines = [map(markdown_text, headers), rule, *(map(markdown_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def fenced(text: str, language: str) -> str:
    """Returns the text as a block of code that nothing in the text can end."""
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
