"""What a setting means to the rest of the harness. It is declared on the setting's field."""

import dataclasses
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Role(enum.Enum):
    """How a difference in it bears on comparing two runs."""

    PROBLEM = "says what is computed, so runs that differ in it are not compared"
    SETTING = "may move a time, so `compare --by` holds it fixed"
    INCIDENTAL = "moves no time, or is logged beside what does"
    INSTRUMENT = "makes times mean something else, so comparing across it takes --mixed"
    COMPILER = "changes together with the other versions, whichever is asked for"
    CANDIDATE = "changes together with the candidate's other names"


class Syntax(enum.Enum):
    """How typed text is read."""

    TEXT = "a comma separates values only under -m"
    WORD = "a comma always separates values"
    CODE = "Python, in which a comma never does"
    PATH = "may be a pattern"
    FILE = "a path that is made absolute, and checked for its size"


class Logged(enum.Enum):
    ALWAYS = enum.auto()
    IF_CHANGED = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True)
class Need:
    what: str  # completes "has no effect without"
    is_met: Callable[[Any], object]  # by a Request


@dataclass(frozen=True)
class Meaning:
    """All that a setting declares.

    The defaults are the safe ones, and are those of a field that declares nothing.
    """

    role: Role = Role.SETTING
    # No value can run code, so replaying someone else's needs no --trust.
    harmless: bool = False
    logged: Logged = Logged.IF_CHANGED
    logged_as: str | None = None  # None: its key
    listed: bool = True  # it gets a column in a sweep's table, if it varies
    fixed_in_replay: bool = False
    syntax: Syntax = Syntax.TEXT
    # It has no effect in a request without this.
    needs: Need | None = None
    # It says only where a run goes or is made, so it is no part of what the run is.
    only_where: bool = False


def setting(default: Any, **meaning: Any) -> Any:
    """Declares a field with a Meaning. The default of a dict is `dict`."""
    metadata = {"meaning": Meaning(**meaning)}
    if default is dict:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)
