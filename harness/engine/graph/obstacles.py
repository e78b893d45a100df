"""Why a graph, or a part of one, cannot be rewritten."""

from harness.system.errors import explain


class Mismatch(Exception):
    """The graph is not of the form that is looked for. The message says how."""


def reason_of(error: Exception) -> str:
    """A graph that nobody foresaw must cost no more than its own pattern."""
    return (
        str(error) if isinstance(error, Mismatch) else f"reading it failed ({explain(error, 200)})"
    )


class Unserved(Mismatch):
    """This option does not exist for this pattern, though another may."""
