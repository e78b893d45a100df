"""Finds the line of the reference that is running."""

import functools
import inspect
from pathlib import Path
from types import CodeType, FrameType

import torch

_ENGINE, _TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
_OUR_TASKS = _ENGINE / "tasks/catalogue"
# Like torch, these only carry out what their caller wrote.
_NOTATIONS = {"einops", "opt_einsum", "contextlib.py"}
# Code that the harness wrote has this global, with the reference's line for each of its own.
ORIGINS = "__origins__"


def running_line(outermost: CodeType) -> str:
    """Returns FILE:LINE of the innermost call that is neither torch's nor the harness's.

    The search ends at a frame of `outermost`. If all is torch's, its outermost line is given.
    """
    frame: FrameType | None = inspect.currentframe()
    in_torch = ""
    while frame and frame.f_code is not outermost:
        name, is_own, is_torch = _kind_of(frame.f_code.co_filename)
        if origins := frame.f_globals.get(ORIGINS):
            return str(origins.get(frame.f_lineno, ""))
        if is_own:
            return f"{name}:{frame.f_lineno}"
        if is_torch and name != "module.py":
            in_torch = f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return in_torch


@functools.cache
def _kind_of(file: str) -> tuple[str, bool, bool]:
    """Returns a file's name, whether it is the reference's own, and whether it is torch's."""
    path = Path(file)
    is_ours = path.is_relative_to(_ENGINE) and not path.is_relative_to(_OUR_TASKS)
    is_torch = path.is_relative_to(_TORCH)
    is_notation = bool(_NOTATIONS.intersection(path.parts[-2:]))
    return path.name, not (is_ours or is_torch or is_notation), is_torch
