"""Checks on numbers that people type."""

import math

from harness.system.errors import BadInput


def require_positive(name: str, value: float | None) -> None:
    """Raises BadInput unless the value is a finite number above zero.

    None passes: it stands for a setting that was not given.
    """
    if value is not None and not 0 < value < math.inf:
        raise BadInput(f"{name} must be a finite number above zero, not {value}.")


def require_not_negative(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise BadInput(f"{name} must be a finite number, zero or more, not {value}.")
