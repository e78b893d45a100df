"""Declares the names that a template defines, for ruff and mypy. This module is never copied."""

from typing import Any

# ---- In extracted.py.jinja

MEASURED: dict[str, str] = {}
SHAPE: dict[str, Any] = {}
DTYPE = ""
_TORCH_DTYPE = ""
_DEVICE = ""
_SEED = 0
_ALLOW_TF32: bool | None = None  # None: as torch has it
_INDUCTOR: dict[str, Any] = {}
_REST_S = 0.0  # before each sample
_LOGGED_US: dict[str, float] = {}
_REWRITTEN: dict[str, tuple[str, bool]] = {}  # each source, and whether it is compiled
_LIBRARY = ""  # the text of task.library
_TAKES_A_MODEL = False  # as its first input
