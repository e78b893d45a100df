"""Prints a driver's sections and tables as Markdown."""

import sys
from collections.abc import Callable, Iterator, Sequence

from harness.report.formats import markdown_table

Section = Callable[[], None]


def headed(sections: Sequence[Section], names: Sequence[str]) -> Iterator[Section]:
    """Yields the named sections, or else all, and prints each one's heading before it."""
    by_name = {section.__name__: section for section in sections}
    if unknown := set(names) - set(by_name):
        sys.exit(f"unknown section {min(unknown)}. Choose from: {', '.join(by_name)}")
    for name in names or by_name:
        print(f"## {name}\n", flush=True)
        yield by_name[name]


def table(headers: str, rows: list[list[str]]) -> None:
    print(markdown_table(headers.split("|"), rows), end="\n\n", flush=True)


def off(value: float, reference: float) -> str:
    """Returns how far the value lies from the reference, such as "+1.5%"."""
    return f"{100 * (value / reference - 1):+.1f}%"
