"""How the generated code of two runs differs, apart from paths, hashes and the compiler's notes."""

import difflib
import re

_NOISE = (
    (r"(?m)^\s*# (kernel path|AOT ID|Compile-time auto-tuning block).*\n", ""),
    (r"(?<![\w.)\]])/(?:[\w.+-]+/)+[\w.+-]+", "PATH"),
    (r"\b(?=[A-Za-z]*[0-9])[A-Za-z0-9]{32,}\b", "HASH"),
    (r"\b0x[0-9a-f]{8,}\b", "ADDRESS"),
)


def code_difference(old: dict[str, bytes], new: dict[str, bytes]) -> str:
    """Returns a unified diff, from each run's artifacts.

    Code that only one of them has is left out.
    """
    lines: list[str] = []
    for name in sorted(each for each in old.keys() & new.keys() if each.startswith("code/")):
        sides = _plain(old[name]), _plain(new[name])
        lines += difflib.unified_diff(*sides, f"old/{name}", f"new/{name}", lineterm="")
    return "\n".join(lines)


def _plain(code: bytes) -> list[str]:
    text = code.decode(errors="replace")
    for pattern, stand_in in _NOISE:
        text = re.sub(pattern, stand_in, text)
    # A kernel's settings stand on one line, hundreds of characters long.
    return [
        part
        for line in text.splitlines()
        for part in (line.split(", ") if "_meta=" in line else [line])
    ]
