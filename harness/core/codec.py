"""Turns the harness's records into JSON values and back, guided by their annotations."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [encode(each) for each in value]
    return value


def decode(kind: type[T], data: Any) -> T:
    """Builds a record from JSON values.

    Fields that `data` lacks take their defaults, so records outlive added fields.
    """
    return typing.cast(T, _decode(kind, data))


def to_json(value: Any) -> str:
    return json.dumps(encode(value), indent=1, allow_nan=False) + "\n"


def to_line(record: Any) -> bytes:
    """Encodes a record as one line with the name of its class, for another process."""
    return json.dumps([type(record).__name__, encode(record)]).encode() + b"\n"


def from_line(base: type[T], line: bytes) -> T:
    """Decodes a line that `to_line` wrote.

    Raises KeyError unless it holds a `base`, or one of the classes made directly from that.
    """
    name, fields = json.loads(line)
    kinds = {kind.__name__: kind for kind in (base, *base.__subclasses__())}
    return decode(kinds[name], fields)


def flatten(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested dicts as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _decode(kind: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if data is None:
        return None
    if origin in (types.UnionType, typing.Union):
        options = [each for each in arguments if each is not types.NoneType]
        return _decode(options[0], data) if len(options) == 1 else data
    if origin is tuple:
        return tuple(_decode(arguments[0], each) for each in data)
    if origin is dict:
        return {key: _decode(arguments[1], each) for key, each in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{key: _decode(hints[key], data[key]) for key in hints if key in data})
    return data
