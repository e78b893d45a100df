"""The built-in datasheets, and the matching of hardware names as people and drivers write them."""

import csv
import functools
import re
from collections.abc import Iterable
from pathlib import Path

from harness.core.dtypes import PRECISIONS
from harness.core.request import Hardware
from harness.system.errors import BadInput, unknown

# With what drivers add for a virtual function, or for AMD's only form factor.
_BRANDS = re.compile(r"nvidia|geforce|tesla|amd|instinct|\b(vf|oam)\b")
_TEXT_COLUMNS = ("name", "device_name", "source")
# These cards are named without their form factor, which people add.
_ALIASES = {"h200sxm": "h200", "b200sxm": "b200"}

# The classic recipe's figures: one peak for every precision, and binary gigabytes.
_CLASSIC = Hardware(
    name="h200_classic",
    memory_gbps=4800 * 2**30 / 1e9,
    tflops=dict.fromkeys(PRECISIONS, 700.0),
    link_gbps=50 * 2**30 / 1e9,
    any_device=True,
)


@functools.cache
def datasheets() -> dict[str, Hardware]:
    return {card.name: card for card in (*map(_from_row, _rows()), _CLASSIC)}


def unknown_peaks(card: str) -> tuple[str, ...]:
    """Returns the precisions that the card has, and whose peaks its datasheet does not give."""
    row = next((each for each in _rows() if each["name"] == card), {})
    return tuple(key for key, text in row.items() if text == "?")


@functools.cache
def _rows() -> list[dict[str, str]]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _from_row(row: dict[str, str]) -> Hardware:
    name, device_names = row["name"], row["device_name"]
    known = {key: text for key, text in row.items() if text not in ("", "?")}
    figures = {key: float(known[key]) for key in known if key not in _TEXT_COLUMNS}
    return Hardware(
        name=name,
        device_names=tuple(device_names.split("|")),
        memory_gbps=figures.pop("memory_gbps"),
        cache_mb=figures.pop("cache_mb", None),
        shared_kb=figures.pop("shared_kb", None),
        tflops=figures,
    )


def _words(name: str) -> list[str]:
    plain = re.sub(r"sxm\d(?!\d)", "sxm", _BRANDS.sub(" ", name.lower()))
    return re.findall(r"[a-z0-9]+", plain)


def _key(name: str) -> str:
    key = "".join(_words(name))
    return _ALIASES.get(key, key)


def match_hardware(text: str, choices: Iterable[str]) -> str:
    """Returns the choice that `text` means.

    A family such as "H100" is refused: its cards differ.
    """
    spellings = {
        name: (name, *datasheets().get(name, Hardware()).device_names) for name in sorted(choices)
    }
    if text in spellings:
        return text
    for name, names in spellings.items():
        if _key(text) and _key(text) in map(_key, names):
            return name
    words = set(_words(text))
    family = [name for name in spellings if words and words <= set(_words(name))]
    if len(family) > 1:
        raise BadInput(f"hardware {text!r} could be {' or '.join(family)}. Name one.")
    raise unknown("hardware", text, spellings)


def names_device(text: str, device_name: str) -> bool:
    """Says whether `text` is the driver's name for this device, or that of its datasheet."""
    cards = [card for name, card in datasheets().items() if _key(name) == _key(text)]
    return _key(text) == _key(device_name) or any(describes(card, device_name) for card in cards)


def describes(hardware: Hardware, device_name: str) -> bool:
    """Says whether the datasheet is that of the device which the driver calls `device_name`."""
    return _key(device_name) in map(_key, hardware.device_names)
