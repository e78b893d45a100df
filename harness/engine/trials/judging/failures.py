"""Words a candidate's failure, so that a compiler's own message is in it."""

import re
import traceback

from harness.system.errors import BadInput, explain

_MOST_DETAIL = 100_000
_MOST_ERROR_LINES = 8


def failure_of(error: BaseException) -> tuple[str, str]:
    """Returns a short reason for the error, and its whole traceback."""
    detail = "".join(traceback.format_exception(error))[-_MOST_DETAIL:]
    # A build's message begins with its command lines, which are longer than a reason may be.
    complaints = re.findall(r"^\S*[:(]\d+\S* (?:fatal )?error\b.*", detail, re.MULTILINE)
    if complaints and "Error building extension" in detail:
        lines = [re.sub(r"^\S*/", "", line) for line in dict.fromkeys(complaints)]
        return "\n".join(["it does not compile:", *lines[:_MOST_ERROR_LINES]]), detail
    if isinstance(error, BadInput):  # from importing it, with the place already
        return str(error), detail
    root = error
    while root.__cause__:
        root = root.__cause__
    said = explain(error, 1500)
    if str(root).strip() not in said:
        said += f"\n{explain(root, 1500)}"
    return _place(error) + said, detail


def _place(error: BaseException) -> str:
    lines = [
        f"{frame.f_code.co_filename}, line {number}: "
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "harness_candidate"
    ]
    return lines[-1] if lines else ""
