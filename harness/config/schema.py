"""The config's typed schema, made from the Request so that the two cannot drift apart."""

import dataclasses
import functools
import typing
from typing import Any

from hydra.core.config_store import ConfigStore

from harness.core.codec import encode
from harness.core.datasheets import datasheets
from harness.core.request import Request

GROUPS = ("task", "hardware", "incumbent", "candidate", "timer", "gate", "env", "preset", "sweep")

# YAML reads 2.10 as 2.1, and a str field would hide that. These are left untyped, and checked.
EXACT_TEXT = ("env.torch", "env.triton", "env.vars")


@dataclasses.dataclass
class _Sweep:
    points: list[str] = dataclasses.field(default_factory=list)


@functools.cache
def key_types() -> dict[str, Any]:
    """Every dotted key of a Request that is not a section, with its annotation."""

    def walk(kind: type, prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, hint in typing.get_type_hints(kind).items():
            is_section = dataclasses.is_dataclass(hint)
            found |= walk(hint, f"{prefix}{name}.") if is_section else {prefix + name: hint}
        return found

    return walk(Request, "")


def type_of(key: str) -> Any:
    """None for an unknown key. Dicts are open to any key."""
    for known, hint in key_types().items():
        if key == known:
            return hint
        if key.startswith(f"{known}.") and typing.get_origin(hint) is dict:
            return typing.get_args(hint)[1]
    return None


@functools.cache
def register() -> None:
    store = ConfigStore.instance()
    sweep = ("sweep", _Sweep, dataclasses.field(default_factory=_Sweep))
    store.store(name="schema", node=_mutable(Request, "", [sweep]))
    for name, hardware in datasheets().items():
        store.store(group="hardware", name=name, node=encode(hardware))


def _mutable(kind: type, prefix: str, more: list[Any]) -> type:
    """OmegaConf cannot merge into a frozen dataclass, so it gets a mutable twin."""
    hints, fields = typing.get_type_hints(kind), []
    for each in dataclasses.fields(kind):
        hint, key = hints[each.name], prefix + each.name
        origin = typing.get_origin(hint)
        if dataclasses.is_dataclass(hint):
            hint = factory = _mutable(typing.cast(type, hint), f"{key}.", [])
        elif origin is tuple:
            hint, factory = list[str], list
        elif origin is dict:
            hint, factory = dict[str, Any] if key in EXACT_TEXT else hint, dict
        else:
            fields.append((each.name, Any if key in EXACT_TEXT else hint, each.default))
            continue
        fields.append((each.name, hint, dataclasses.field(default_factory=factory)))
    return dataclasses.make_dataclass(kind.__name__, [*fields, *more])
