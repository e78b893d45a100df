"""Numbers as spreadsheets write them, in any locale. One with two readings is refused."""

import math
import re
from collections.abc import Iterable

_SPACES = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_NUMBER = re.compile(r"[0-9.,]*[0-9][0-9.,]*([eE][+-]?[0-9]+)?")
_ONE_GROUP = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


def decimal_mark(texts: Iterable[str], delimiter: str) -> str | None:
    """Returns the decimal mark that a column shows, or None if a mark could be of either kind."""
    texts = [_SPACES.sub("", text) for text in texts]
    for text in texts:
        marks = re.findall("[.,]", text)
        if marks and _NUMBER.fullmatch(text) and not _ONE_GROUP.fullmatch(text):
            repeated = marks.count(marks[-1]) > 1
            return _other(marks[-1]) if repeated else str(marks[-1])
    has_comma, has_point = (any(mark in text for text in texts) for mark in ",.")
    # Spreadsheets turn to semicolons because the comma is their decimal mark.
    if delimiter == ";":
        return None if has_point else ","
    return None if has_comma else "."


def positive_number(text: str, mark: str | None) -> float:
    """Reads a number above zero. Raises ValueError, with what was expected."""
    plain = _SPACES.sub("", text)
    if mark is None and _ONE_GROUP.fullmatch(plain):
        raise ValueError(f"a time whose {plain[-4]!r} could not mark both decimals and thousands")
    mark = mark or "."
    grouped = rf"[1-9][0-9]{{0,2}}(\{_other(mark)}[0-9]{{3}})+(\{mark}[0-9]*)?"
    if re.fullmatch(grouped, plain):
        plain = plain.replace(_other(mark), "")
    if _NUMBER.fullmatch(plain) and _other(mark) not in plain and plain.count(mark) < 2:
        value = float(plain.replace(mark, "."))
        if 0 < value < math.inf:
            return value
    raise ValueError(
        "a time above zero, with a decimal comma" if mark == "," else "a time above zero"
    )


def canonical(text: str) -> str:
    """Returns a size or a step in one spelling: 4,096 and 4096.0 are 4096, and TRUE is true."""
    plain = _SPACES.sub("", text.strip())
    if re.fullmatch(r"[1-9][0-9]{0,2}([.,][0-9]{3})+", plain):
        return re.sub("[.,]", "", plain)
    if whole := re.fullmatch(r"0*([0-9]+?)([.,]0*)?", plain):
        return whole[1]
    return plain.lower() if plain.lower() in ("true", "false") else text.strip()


def _other(mark: str) -> str:
    return "," if mark == "." else "."
