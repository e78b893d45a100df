"""Applies the user's sizes to a task's default shape, and refuses those that make no sense."""

import math
from typing import Any

from harness.system.errors import BadInput, unknown


def resolve_shape(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the default shape with the given sizes in it.

    A default that names another dimension follows that dimension.
    """
    for dim in given:
        if not defaults:
            raise BadInput(f"this task has no dimensions, so task.shape.{dim} means nothing.")
        if dim not in defaults:
            raise unknown("dimension", dim, defaults)
    shape = {}
    for dim, default in defaults.items():
        if isinstance(default, str) and default in defaults:
            like, default = defaults[default], given.get(default, defaults[default])
        else:
            like = default
        shape[dim] = _checked(dim, given[dim], like) if dim in given else default
    return shape


def _checked(dim: str, value: Any, like: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    is_finite = is_number and (isinstance(value, int) or math.isfinite(value))
    if isinstance(like, bool):
        if value in (0, 1):
            return bool(value)
        expected = "true or false"
    elif isinstance(like, int):
        # A default of zero or less is a padding or an axis, not a size.
        if is_finite and value == int(value) and (value > 0 or like <= 0):
            return int(value)
        expected = "a whole number above zero" if like > 0 else "a whole number"
    elif isinstance(like, float):
        if is_finite:
            return float(value)
        expected = "a finite number"
    elif isinstance(like, list | tuple):
        if isinstance(value, list | tuple):
            return [_checked(dim, each, like[0]) for each in value] if like else list(value)
        expected = "a list"
    elif is_number and not is_finite:
        expected = "finite"
    else:
        return value
    raise BadInput(f"task.shape.{dim} must be {expected}, not {value!r}.")
