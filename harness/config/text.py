"""Splits and quotes typed values as text, where Hydra's grammar would read them as numbers."""

import re

from hydra.core.override_parser.types import Quote, QuotedString

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)


def split_commas(text: str) -> list[str]:
    """Splits at bare commas outside brackets and quotes. An apostrophe in a word is no quote."""
    pieces, depth, start, at = [], 0, 0, 0
    while at < len(text):
        opens_value = not text[:at].strip() or text[:at].rstrip()[-1] in ",:([{"
        if opens_value and (quotation := _QUOTED.match(text, at)):
            at = quotation.end()
            continue
        depth = max(0, depth + (text[at] in "([{") - (text[at] in ")]}"))
        if text[at] == "," and not depth and text[at - 1 : at] != "\\":
            pieces.append(text[start:at])
            start = at + 1
        at += 1
    return [piece.strip() for piece in (*pieces, text[start:])]


def inside(text: str, opening: str, closing: str) -> list[str] | None:
    """Returns the items of `[a,b]` or `choice(a,b)`, or None if the text is not of that form."""
    if not (text.startswith(opening) and text.endswith(closing)) or len(split_commas(text)) > 1:
        return None
    items = text[len(opening) : -len(closing)]
    return split_commas(items) if items.strip() else []


def unquoted(text: str) -> str:
    if not _QUOTED.fullmatch(text):
        return text
    # As in Hydra, backslashes escape only where they lead up to the quotation's own quote.
    escapes = re.compile(rf"(\\+)({text[0]}|\Z)")
    return escapes.sub(lambda match: "\\" * (len(match[1]) // 2) + match[2], text[1:-1])


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
