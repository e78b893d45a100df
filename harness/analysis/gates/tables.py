"""Reads a table of reference times, as the harness writes it or as a spreadsheet saves it."""

import contextlib
import csv
import io
import re
from pathlib import Path

from harness.analysis.gates.numbers import canonical, decimal_mark, positive_number
from harness.core.dtypes import parse_dtype
from harness.core.spec import GateTime
from harness.system.errors import BadInput
from harness.system.files import read_text

_US_IN = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
_TIME = re.compile(r"(?:(?:ref|reference)_)?(?:time_)?(?:in_)?(ns|us|ms)|(?:reference_)?time_(s)")
_LABELS = ("step", "task", "device", "dtype", "timer")
_DELIMITERS = ";\t,"

Line = tuple[int, list[str]]  # its number, and its cells


def shipped_tables() -> dict[str, Path]:
    return {path.stem: path for path in Path(__file__).parent.glob("*.csv")}


def read_table(table: str) -> list[GateTime]:
    """Reads a table of reference times.

    `table` is a path, or the name of a table that is shipped.
    """
    path = shipped_tables().get(table, Path(table))
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise BadInput(f"{path} is a workbook. Save the sheet as CSV.")
    return parse_table(read_text(path, otherwise="cp1252"), path.name)


def parse_table(text: str, name: str) -> list[GateTime]:
    delimiter, (first, header), lines = _split(text, name)
    named = [column for column in header if column]
    time, *more = [column for column in named if _TIME.fullmatch(column)]
    if more or len(set(named)) < len(named):
        raise BadInput(f"{name}, line {first}: expected one time column, and no column twice.")
    rows = []
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise BadInput(
                f"{name}, line {number}: expected {len(header)} cells, not {len(cells)}."
            )
        row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        # Files that were joined repeat their header.
        if _column(row[time]) != time:
            rows.append((f"{name}, line {number}", row))
    if not rows:
        raise BadInput(f"{name} has no rows under its header.")
    mark = decimal_mark((row[time] for _, row in rows), delimiter)
    times = [_gate_time(origin, row, time, mark) for origin, row in rows]
    for label in (each for each in _LABELS if each in header):
        blank = [origin for origin, row in rows if not row[label]]
        if 0 < len(blank) < len(rows):
            raise BadInput(f"{blank[0]} has no {label}. If the cell was merged, fill in each row.")
    return times


def _split(text: str, name: str) -> tuple[str, Line, list[Line]]:
    """Returns the delimiter, the header and the lines below it.

    Whatever stands above is a title.
    """
    for delimiter in _DELIMITERS:
        lines: list[Line] = []
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        lines = [line for line in lines if any(line[1]) and not line[1][0].startswith("#")]
        for index, (number, cells) in enumerate(lines):
            header = [_column(cell) for cell in cells]
            if sum(map(bool, header)) > 1 and any(map(_TIME.fullmatch, header)):
                return delimiter, (number, header), lines[index + 1 :]
    raise BadInput(f"{name}: expected a header such as step,m,n,k,time_ms. A time needs its unit.")


def _column(cell: str) -> str:
    plain = re.sub("[\u00b5\u03bc]", "u", cell.lower()).strip("\ufeff ").removeprefix("shape.")
    return "_".join(re.findall(r"[^\W_]+", plain))


def _gate_time(origin: str, row: dict[str, str], time: str, mark: str | None) -> GateTime:
    try:
        us = positive_number(row[time], mark) * _US_IN[time.rpartition("_")[2]]
        dtype = parse_dtype(row["dtype"]) if row.get("dtype") else None
    except BadInput as error:
        raise BadInput(f"{origin}: {error}") from error
    except ValueError as error:
        raise BadInput(f"{origin}: expected {error}, not {row[time][:40]!r}.") from error
    return GateTime(
        float(f"{us:.12g}"),
        origin,
        {key: canonical(text) for key, text in row.items() if text and key not in (time, *_LABELS)},
        step=canonical(row.get("step", "")) or None,
        task=row.get("task") or None,
        device=row.get("device") or None,
        dtype=dtype,
        timer=row.get("timer", "").lower() or None,
    )
