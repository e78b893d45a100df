"""Looks up what the fields of a Request declare: by config key, or by the name of a param."""

import dataclasses
import functools
import typing
from dataclasses import dataclass
from typing import Any

from harness.core.codec import encode, flatten
from harness.core.datasheets import datasheets
from harness.core.meaning import Meaning, Role
from harness.core.request import Hardware, Request

# Params that no setting gives: a run finds them out, or `mlflow run` logs them.
FOREIGN = ("overrides", "id")
NO_EFFECT = "has no effect"
# The params of the packages that were installed, and of the variables that were inherited.
PACKAGE, VARIABLE = "package.", "variable."
_OBSERVED_PARAMS = {
    PACKAGE: Meaning(Role.COMPILER, listed=False),
    VARIABLE: Meaning(Role.INCIDENTAL),
    "device": Meaning(Role.INSTRUMENT, listed=False),
    **dict.fromkeys(["torch", "triton", "driver"], Meaning(Role.COMPILER)),
    **dict.fromkeys(["python", "cuda"], Meaning(Role.COMPILER, listed=False)),
    "task.sha256": Meaning(listed=False),
    "candidate.sha256": Meaning(Role.CANDIDATE, listed=False),
    **dict.fromkeys(FOREIGN, Meaning(Role.INCIDENTAL)),
}


@dataclass(frozen=True)
class Field:
    key: str  # dotted
    kind: Any  # its annotation
    meaning: Meaning

    @property
    def param(self) -> str:
        return self.meaning.logged_as or self.key

    @property
    def is_open(self) -> bool:
        """Whether it is a dict, which takes any key below its own."""
        return typing.get_origin(self.kind) is dict


@functools.cache
def fields() -> tuple[Field, ...]:
    """Returns every field of a Request and of its sections."""

    def within(section: Any, prefix: str) -> list[Field]:
        leaves, hints = [], typing.get_type_hints(section)
        for each in dataclasses.fields(section):
            key, kind = prefix + each.name, hints[each.name]
            if dataclasses.is_dataclass(kind):
                leaves += within(kind, f"{key}.")
            else:
                leaves.append(Field(key, kind, each.metadata.get("meaning", Meaning())))
        return leaves

    return tuple(within(Request, ""))


@functools.cache
def field_of(key: str) -> Field | None:
    return next((each for each in fields() if _is_under(key, each.key, each.is_open)), None)


def meaning_of(key: str) -> Meaning:
    return field.meaning if (field := field_of(key)) else Meaning()


@functools.cache
def field_of_param(name: str) -> Field | None:
    return next((each for each in fields() if _is_under(name, each.param, each.is_open)), None)


def meaning_of_param(name: str) -> Meaning:
    """Returns a param's Meaning. One that a newer harness logged gets the safe defaults."""
    if field := field_of_param(name):
        return field.meaning
    return _OBSERVED_PARAMS.get(name) or _OBSERVED_PARAMS.get(
        f"{name.partition('.')[0]}.", Meaning()
    )


def _is_under(name: str, own: str, is_open: bool) -> bool:
    return name == own or (is_open and name.startswith(f"{own}."))


def values_of(request: Request) -> dict[str, Any]:
    """Returns a request's values by dotted key."""
    return flatten(encode(request))


def changed_in(request: Request) -> dict[str, Any]:
    """Returns the values that are not defaults. A card's defaults are those of its datasheet."""
    defaults = values_of(Request(hardware=datasheets().get(request.hardware.name, Hardware())))
    return {key: value for key, value in values_of(request).items() if value != defaults.get(key)}


def idle_settings(request: Request) -> tuple[str, ...]:
    """Says which settings were changed, and have no effect."""
    changed = dict.fromkeys(filter(None, map(field_of, changed_in(request))))
    return tuple(
        f"{each.key} {NO_EFFECT} without {need.what}."
        for each in changed
        if (need := each.meaning.needs) and not need.is_met(request)
    )
