"""Makes other people's text safe to show."""

import re
from collections.abc import Iterable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# An underscore within a word starts no emphasis, and names are full of those.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])")


def harmless(text: str) -> str:
    """Spells out the text's control characters, so that they cannot redraw the screen."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def markdown_text(text: str) -> str:
    """Returns the text as one line of Markdown that reads as it was written."""
    return _MARKUP.sub(r"\\\g<0>", harmless(" ".join(text.split())))


def markdown_facts(facts: Iterable[tuple[str, str]]) -> list[str]:
    """Returns a line of Markdown for each text, with its label in bold if it has one."""
    return [
        (f"**{markdown_text(label)}:** " if label else "") + markdown_text(text)
        for label, text in facts
    ]


def shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[: characters - 1]}…"
